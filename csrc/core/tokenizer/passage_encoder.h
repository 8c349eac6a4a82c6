#pragma once

#include "core/tokenizer/pipeline.h"
#include "core/tokenizer/scratch_pool.h"

namespace hotops::tokenizer {

// Appends the ids of added tokens and passages, in order. Words are fastest in bulk, so it gathers
// short passages, and the ids are complete only after flush().
class PassageEncoder {
 public:
  PassageEncoder(const Pipeline& pipeline, const CachePlan& plan, Scratch& scratch,
                 Buffer<TokenId>& ids);

  void add(TokenId token);
  void add(std::string_view passage);
  void flush();

 private:
  WordStarts split(std::string_view passage);
  // Returns where it starts.
  size_t gather(std::string_view text);
  void encode_words(std::string_view text, WordStarts starts);

  const Pipeline& pipeline_;
  const CachePlan& plan_;
  Scratch& scratch_;
  GatheredPassages& gathered_;
  Buffer<TokenId>& ids_;
};

}  // namespace hotops::tokenizer
