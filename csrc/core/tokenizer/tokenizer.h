#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/decoders/detokenizer.h"
#include "core/tokenizer/packed_ids.h"
#include "core/tokenizer/pipeline/trace.h"
#include "core/tokenizer/text/text.h"

namespace hotops::tokenizer {

struct EncodeOptions {
  // Whether the post-processor adds its tokens.
  bool add_special_tokens = true;
  // Whether special tokens in the text are encoded as ordinary text.
  bool split_special_tokens = false;
  // Whether the file's own truncation and padding apply.
  bool file_lengths = true;
};

// Gives the ids and text that Hugging Face's tokenizers gives for the same tokenizer.json. It is
// immutable, and any number of threads may use it. Bad input throws std::invalid_argument.
class Tokenizer {
 public:
  // Each call that runs at the same time as others has a word cache of up to `cache_bytes`.
  Tokenizer(std::string_view json, size_t cache_bytes);
  ~Tokenizer();

  Buffer<TokenId> encode(const Text& text, const EncodeOptions& options = {},
                         int threads = 1) const;
  PackedIds encode_packed(std::span<const Text> texts, int threads,
                          const EncodeOptions& options = {}) const;
  // As encode_packed. Once a large result is dropped, a later call may reuse its memory.
  std::shared_ptr<PackedIds> encode_shared(std::span<const Text> texts, int threads,
                                           const EncodeOptions& options = {}) const;
  Trace trace(const Text& text, bool split_special_tokens = false) const;

  const Detokenizer& detokenizer() const;
  // The file without the model's vocabulary and merges, and with the added tokens' true ids.
  const std::string& settings() const;

  // Both leave out the scratches that calls are using.
  CacheStats cache_stats() const;
  void drop_scratches() const;  // Also frees the memory of a dropped result.

 private:
  class Engine;
  std::unique_ptr<Engine> engine_;
};

}  // namespace hotops::tokenizer
