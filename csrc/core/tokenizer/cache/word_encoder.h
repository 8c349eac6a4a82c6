#pragma once

#include "core/tokenizer/cache/shared_word_cache.h"
#include "core/tokenizer/cache/word_cache.h"
#include "core/tokenizer/splitters/splitter.h"

namespace hotops::tokenizer {

// Turns a chunk's words into ids through a word cache. One thread uses it at a time.
class WordEncoder {
 public:
  // Encodes the words that missed the cache. It must append their ids and set ends[i] to ids.size()
  // after word i.
  using OnMisses = FunctionRef<void(std::span<const std::string_view> words, Buffer<TokenId>& ids,
                                    std::span<size_t> ends)>;

  // A word of just this byte, which UTF-8 never has, stands for the chunk's next added token.
  static constexpr char kTokenPlaceholder = '\xFF';

  struct Chunk {
    std::string_view text;
    WordStarts starts;  // The bit at text.size() must be set too.
    const TokenId* tokens;
  };

  explicit WordEncoder(size_t cache_bytes) : cache_(cache_bytes) {}

  // Uses the shared cache in place of its own until finish_call().
  void attach(SharedWordCache& shared_cache);
  void finish_call();

  // Grows the cache up front for this much text, which saves several rehashes.
  void size_for(size_t text_length) { cache_.reserve(std::min(text_length, 2 * kHugePageBytes)); }

  void encode(const Chunk& chunk, Buffer<TokenId>& ids, OnMisses on_misses);

  void add_to(CacheStats& stats) const;

 private:
  template <class Cache>
  class Run;

  // Both return the table to use from now on, since a full shared table is replaced.
  static WordCache* insert_words(WordCache* cache, std::span<const CachedWord> words);
  SharedWordTable* insert_words(SharedWordTable* cache, std::span<const CachedWord> words);

  static constexpr size_t kBatchWords = 192;
  static constexpr size_t kMaxBatchWords = kBatchWords + kBlockBytes;
  static constexpr size_t kFlushDeferred = 256;
  static constexpr size_t kMaxDeferred = kFlushDeferred + kMaxBatchWords;

  // A word that the fast path couldn't resolve. Its ids belong after `hits_before` ids of hit_ids_.
  struct Deferred {
    std::string_view word;
    WordKey key;
    size_t hits_before;
    size_t span;  // Index of its range of ids in other_ids_.
  };

  WordCache cache_;
  SharedWordCache* shared_cache_ = nullptr;
  std::shared_ptr<SharedWordTable> shared_table_;
  size_t words_ = 0;
  size_t misses_ = 0;
  Buffer<TokenId> hit_ids_;
  Buffer<TokenId> other_ids_;
  std::array<Deferred, kMaxDeferred> deferred_{};
  std::array<std::string_view, kMaxDeferred> missed_words_;
  std::array<CachedWord, kMaxDeferred> new_words_{};
  // Maps a hash to a likely index in missed_words_, so that a repeated miss is encoded once.
  std::array<uint16_t, 1024> recent_misses_{};
};

}  // namespace hotops::tokenizer
