#pragma once

#include "core/tokenizer/pipeline/pipeline.h"
#include "core/tokenizer/pipeline/scratch_pool.h"

namespace hotops::tokenizer {

// Appends the ids of added tokens and chunks to `ids`, in order. Word lookups are fastest in large
// batches, so short chunks are buffered, and `ids` is complete only after flush().
class ChunkEncoder {
 public:
  ChunkEncoder(const Pipeline& pipeline, const CachePlan& plan, Scratch& scratch,
               Buffer<TokenId>& ids);

  void add(TokenId token);
  void add(std::string_view chunk);
  void flush();

 private:
  WordStarts split(std::string_view chunk);
  // Appends `text` to the buffer of short chunks, and returns its offset there.
  size_t gather(std::string_view text);
  void encode_words(std::string_view text, WordStarts starts);

  const Pipeline& pipeline_;
  const CachePlan& plan_;
  Scratch& scratch_;
  GatheredChunks& gathered_;
  Buffer<TokenId>& ids_;
};

}  // namespace hotops::tokenizer
