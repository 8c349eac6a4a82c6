#pragma once

#include "core/tokenizer/pipeline/chunk_encoder.h"

namespace hotops::tokenizer {

// Collects the added tokens and chunks of one huge text, encodes them in parallel, and appends the
// ids in order.
class ChunkQueue {
 public:
  ChunkQueue(const Pipeline& pipeline, const CachePlan& plan, ScratchPool& pool, int threads,
             Buffer<TokenId>& ids)
      : pipeline_(pipeline), plan_(plan), pool_(pool), threads_(threads), ids_(ids) {}

  void add(TokenId token);
  void add(std::string_view chunk);
  void flush();

 private:
  // An added token or, if `token` is kNoToken, the chunk that ends at `end` in text_.
  struct Item {
    size_t end;
    TokenId token;
  };

  const Pipeline& pipeline_;
  const CachePlan& plan_;
  ScratchPool& pool_;
  int threads_;
  Buffer<TokenId>& ids_;

  Buffer<char> text_;
  std::vector<Item> items_{{0, kNoToken}};
  std::vector<size_t> task_starts_{1};
};

}  // namespace hotops::tokenizer
