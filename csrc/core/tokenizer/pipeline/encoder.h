#pragma once

#include "core/tokenizer/pipeline/pipeline.h"
#include "core/tokenizer/pipeline/scratch_pool.h"
#include "core/tokenizer/pipeline/trace.h"

namespace hotops::tokenizer {

// Runs added-token matching, the normalizers, the pre-tokenizers and the model on valid UTF-8, on
// one thread. The caller applies the post-processor.
class Encoder {
 public:
  Encoder(const Pipeline& pipeline, const CachePlan& plan, Scratch& scratch, bool split_special);

  void encode(std::string_view text, Buffer<TokenId>& ids);
  Trace trace(std::string_view text);

  // The first half of encode(). It emits added tokens and chunks: stretches of normalized text,
  // usually short, that a ChunkEncoder can encode independently on any thread.
  void find_chunks(std::string_view text, FunctionRef<void(TokenId)> on_token,
                   FunctionRef<void(std::string_view)> on_chunk);

 private:
  using OnToken = FunctionRef<void(TokenId, const Piece&)>;

  // Runs the stages before the pre-tokenizer at index `end_step`.
  void find_pieces(const Piece& text, size_t end_step, OnToken on_token, NextStage on_piece);

  const Pipeline& pipeline_;
  const CachePlan& plan_;
  Scratch& scratch_;
  bool split_special_;
};

}  // namespace hotops::tokenizer
