#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/tokenizer/pipeline.h"
#include "core/tokenizer/scratch_pool.h"
#include "core/tokenizer/text.h"

namespace hotops::tokenizer {

struct EncodeOptions {
  // Whether the post-processor adds its tokens. ByteLevel has none.
  bool add_special_tokens = true;
  // Whether special tokens in the text are encoded as ordinary text.
  bool split_special_tokens = false;
};

// The ids of text i are ids[offsets[i]] up to ids[offsets[i + 1]].
struct PackedIds {
  Buffer<TokenId> ids;
  std::vector<int64_t> offsets;
};

// Gives the ids and text that Hugging Face's tokenizers gives for the same tokenizer.json. It is
// immutable, and any number of threads may use it. Bad input throws std::invalid_argument.
class Tokenizer {
 public:
  // Each thread that encodes at the same time as others has a word cache of up to `cache_bytes`.
  Tokenizer(std::string_view json, size_t cache_bytes);

  Buffer<TokenId> encode(const Text& text, const EncodeOptions& options = {}) const;
  PackedIds encode_packed(std::span<const Text> texts, int threads,
                          const EncodeOptions& options = {}) const;

  const Detokenizer& detokenizer() const { return pipeline_.detokenizer; }

 private:
  Pipeline pipeline_;
  mutable ScratchPool pool_;
};

}  // namespace hotops::tokenizer
