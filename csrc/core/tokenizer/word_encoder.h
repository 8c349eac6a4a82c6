#pragma once

#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/word_cache.h"

namespace hotops::tokenizer {

// Turns a passage's words into ids through a word cache, for one thread.
class WordEncoder {
 public:
  // Appends the words' ids, and sets ends[i] to the number of ids after word i.
  using OnMisses = FunctionRef<void(std::span<const std::string_view> words, Buffer<TokenId>& ids,
                                    std::span<size_t> ends)>;

  explicit WordEncoder(size_t cache_bytes) : cache_(cache_bytes) {}

  // `starts` also has the bit after the passage's last byte set.
  void encode(std::string_view passage, WordStarts starts, Buffer<TokenId>& ids,
              OnMisses on_misses);

  void add_to(CacheStats& stats) const;
  void drop_large_buffers();

 private:
  class Run;

  WordCache cache_;
  size_t words_ = 0;
  size_t misses_ = 0;
  Buffer<TokenId> hit_ids_;
  Buffer<TokenId> other_ids_;
  // By hash, a guess at which of the current misses a word is.
  std::array<uint16_t, 1024> recent_misses_{};
};

}  // namespace hotops::tokenizer
