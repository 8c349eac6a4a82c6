#pragma once

#include "core/tokenizer/cache/shared_word_cache.h"
#include "core/tokenizer/cache/word_cache.h"
#include "core/tokenizer/splitters/splitter.h"

namespace hotops::tokenizer {

// Turns a chunk's words into ids through a word cache, for one thread.
class WordEncoder {
 public:
  // Appends the words' ids, and sets ends[i] to the number of ids after word i.
  using OnMisses = FunctionRef<void(std::span<const std::string_view> words, Buffer<TokenId>& ids,
                                    std::span<size_t> ends)>;

  // A word of this one byte, which no text has, stands for the next of a chunk's `tokens`.
  static constexpr char kTokenMark = '\xFF';

  struct Chunk {
    std::string_view text;
    WordStarts starts;  // Also with the bit after the last byte set.
    const TokenId* tokens;
  };

  explicit WordEncoder(size_t cache_bytes) : cache_(cache_bytes) {}

  // Until finish_call(), it uses that cache in place of its own.
  void join(SharedWordCache& shared_cache);
  void finish_call();

  // Spares the cache the first steps by which it would grow over that much text.
  void expect(size_t text_length) { cache_.reserve(std::min(text_length, 2 * kHugePageBytes)); }

  void encode(const Chunk& chunk, Buffer<TokenId>& ids, OnMisses on_misses);

  void add_to(CacheStats& stats) const;

 private:
  template <class Cache>
  class Run;

  // Both return the cache to go on with.
  static WordCache* remember(WordCache* cache, std::span<const CachedWord> words);
  SharedWordTable* remember(SharedWordTable* cache, std::span<const CachedWord> words);

  static constexpr size_t kBatchWords = 192;
  static constexpr size_t kMostBatchWords = kBatchWords + kBlockBytes;
  static constexpr size_t kEnoughDeferred = 256;
  static constexpr size_t kMostDeferred = kEnoughDeferred + kMostBatchWords;

  struct Deferred {
    std::string_view word;
    WordKey key;
    size_t hits_before;
    size_t span;  // Which part of other_ids_ is its own.
  };

  WordCache cache_;
  SharedWordCache* shared_cache_ = nullptr;
  std::shared_ptr<SharedWordTable> shared_table_;
  size_t words_ = 0;
  size_t misses_ = 0;
  Buffer<TokenId> hit_ids_;
  Buffer<TokenId> other_ids_;
  std::array<Deferred, kMostDeferred> deferred_{};
  std::array<std::string_view, kMostDeferred> missed_words_;
  std::array<CachedWord, kMostDeferred> new_words_{};
  // By hash, a guess at which of the current misses a word is.
  std::array<uint16_t, 1024> recent_misses_{};
};

}  // namespace hotops::tokenizer
