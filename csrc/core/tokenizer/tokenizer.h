#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/tokenizer/cache/cache_stats.h"
#include "core/tokenizer/decoders/detokenizer.h"
#include "core/tokenizer/gpu/call.h"
#include "core/tokenizer/packed_ids.h"
#include "core/tokenizer/pipeline/trace.h"
#include "core/tokenizer/text/text.h"

namespace hotops::tokenizer {

struct EncodeOptions {
  // Whether the post-processor adds its tokens.
  bool add_special_tokens = true;
  // Whether special tokens in the text are encoded as ordinary text.
  bool split_special_tokens = false;
  // Whether to apply the truncation and padding that tokenizer.json specifies.
  bool file_lengths = true;
};

// Gives the ids and text that Hugging Face's tokenizers gives for the same tokenizer.json. It is
// immutable, and any number of threads may use it. Bad input throws std::invalid_argument.
class Tokenizer {
 public:
  // `json` is the content of a tokenizer.json. Each concurrent call has its own word cache of up to
  // `cache_bytes`; 0 turns caching off.
  Tokenizer(std::string_view json, size_t cache_bytes);
  ~Tokenizer();

  Buffer<TokenId> encode(const Text& text, const EncodeOptions& options = {},
                         int threads = 1) const;
  PackedIds encode_packed(std::span<const Text> texts, int threads,
                          const EncodeOptions& options = {}) const;
  // Like encode_packed, but a later call may reuse a large result's memory once it is dropped.
  std::shared_ptr<PackedIds> encode_shared(std::span<const Text> texts, int threads,
                                           const EncodeOptions& options = {}) const;
  // Gives encode_packed's result on a GPU. It waits for the device several times, and leaves only
  // the writing of the ids queued. It throws for a tokenizer that loader/gpu_support.h rules out.
  void encode_on_gpu(gpu::Device& device, const gpu::Input& input, const gpu::Output& output,
                     const EncodeOptions& options = {}) const;
  // Encodes on one thread without the word cache or the post-processor, and tracks offsets.
  Trace trace(const Text& text, bool split_special_tokens = false) const;

  const Detokenizer& detokenizer() const;
  // The JSON without the model's vocabulary and merges. Added tokens have the ids actually used.
  const std::string& settings() const;

  // These skip the scratch buffers and caches that running calls are using.
  CacheStats cache_stats() const;
  gpu::Stats gpu_stats(int device) const;
  void drop_scratches() const;  // Also frees the result memory kept for encode_shared.

 private:
  class Engine;
  std::unique_ptr<Engine> engine_;
};

}  // namespace hotops::tokenizer
