// The encoder's inner loop. Words go through it a batch at a time, in three passes with hardly a
// branch: list their ends, hash them and prefetch their entries, then copy the ids out. A word that
// its first entry doesn't settle is put off, so that the cache misses of many such words overlap.
#include "core/tokenizer/cache/word_encoder.h"

#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kEnoughHitIds = 4096;
constexpr size_t kCopyWidth = 8;

// Keeps the compiler from packing such values into vectors, which is slower than storing each.
size_t in_register(size_t value) {
  asm("" : "+r"(value));
  return value;
}

// Lists the positions of the set bits. It writes them eight at a time, so that the loop's length is
// predictable, and leaves garbage after the end that it returns.
size_t* list_bits(uint64_t bits, size_t base, size_t* out) {
  size_t* end = out + std::popcount(bits);
  const auto write_eight = [&] {
    for (int i = 0; i < 8; ++i) {
      // The top bit spares countr_zero its test for 0.
      *out++ = in_register(base + std::countr_zero(bits | uint64_t{1} << 63));
      bits &= bits - 1;
    }
  };
  write_eight();
  write_eight();
  while (out < end) write_eight();
  return end;
}

// Reads and writes up to kCopyWidth ids too many.
TokenId* copy_roughly(const TokenId* ids, size_t count, TokenId* out) {
  size_t i = 0;
  do {
    std::memcpy(out + i, ids + i, kCopyWidth * sizeof(TokenId));
    i += kCopyWidth;
  } while (i < count);
  return out + count;
}

}  // namespace

template <class Cache>
class WordEncoder::Run {
 public:
  Run(WordEncoder& owner, Cache* cache, const Chunk& chunk, Buffer<TokenId>& ids,
      OnMisses on_misses)
      : owner_(owner),
        cache_(cache),
        text_(chunk.text),
        next_token_(chunk.tokens),
        ids_(ids),
        on_misses_(on_misses) {}

  void encode(WordStarts starts) {
    owner_.hit_ids_.clear();
    edges_[0] = 0;
    starts[0] &= ~uint64_t{1};
    for (size_t block = 0; block < starts.size();) {
      size_t words = 0;
      for (; block < starts.size() && words < kBatchWords; ++block) {
        words = list_bits(starts[block], block * kBlockBytes, &edges_[words + 1]) - &edges_[1];
      }
      make_keys(words);
      copy_hits(words);
      edges_[0] = edges_[words];
      owner_.words_ += words;
      if (block == starts.size() || deferred_count_ >= kEnoughDeferred ||
          owner_.hit_ids_.size() >= kEnoughHitIds) {
        settle_deferred();
      }
    }
  }

 private:
  void make_keys(size_t words) {
    const WordEntry* entries = cache_->entries().data();
    const size_t mask = cache_->entries().size() - 1;
    const auto set_key = [&](size_t i, const char* bytes) {
      const WordKey key = WordKey::of_short(bytes, edges_[i + 1] - edges_[i]);
      keys_[i] = key;
      homes_[i] = &entries[key.hash() & mask];
      __builtin_prefetch(homes_[i]);
    };
    for (; words > 0 && edges_[words - 1] + WordKey::kBytes > text_.size(); --words) {
      std::array<char, WordKey::kBytes> padded{};
      text_.copy(padded.data(), WordKey::kBytes, edges_[words - 1]);
      set_key(words - 1, padded.data());
    }
    const char* text = text_.data();
    for (size_t i = 0; i < words; ++i) set_key(i, text + edges_[i]);
  }

  void copy_hits(size_t words) {
    Buffer<TokenId>& hits = owner_.hit_ids_;
    hits.make_room(words * WordEntry::kInlineIds + kCopyWidth);
    TokenId* out = hits.data();
    size_t count = hits.size();
    std::array<uint32_t, kMostBatchWords> others;  // Each is the hits before it, and its index.
    size_t other_count = 0;
    for (size_t i = 0; i < words; ++i) {
      const WordEntry& entry = Cache::candidate(homes_[i], keys_[i]);
      static_assert(WordEntry::kInlineIds == 3);
      const size_t is_other = (Cache::difference(entry, keys_[i]) | entry.count >> 2) != 0 ? 1 : 0;
      const size_t length = entry.count & (is_other - 1);
      // One 16-byte copy, the count included; the next word overwrites the excess.
      std::memcpy(out + count, reinterpret_cast<const char*>(&entry) + sizeof(WordKey), 16);
      others[other_count] = count * kMostBatchWords + i;
      other_count += is_other;
      count += length;
    }
    hits.commit(out + count);

    for (const uint32_t other : std::span(others).first(other_count)) {
      const size_t i = other % kMostBatchWords;
      const std::string_view word(text_.data() + edges_[i], edges_[i + 1] - edges_[i]);
      WordKey key = keys_[i];
      if (word.size() >= WordKey::kBytes) {
        key = WordKey::of_long(word);
        __builtin_prefetch(&cache_->home(key));
      } else {
        __builtin_prefetch(homes_[i] + 1);  // Where the search goes on.
      }
      owner_.deferred_[deferred_count_++] = {word, key, other / kMostBatchWords, 0};
    }
  }

  void settle_deferred() {
    const std::span deferred(owner_.deferred_.data(), std::exchange(deferred_count_, 0));
    Buffer<TokenId>& others = owner_.other_ids_;
    others.clear();
    for (const Deferred& each : deferred) cache_->prefetch_overflow(each.key);

    // The words found have the first spans of `others`, and the misses those after.
    size_t found = 0;
    size_t misses = 0;
    auto& missed_words = owner_.missed_words_;
    for (Deferred& each : deferred) {
      if (append_if_known(each, others)) {
        each.span = found++;
        span_ends_[found] = others.size();
        continue;
      }
      auto& recent = owner_.recent_misses_;
      uint16_t& miss = recent[(each.key.hash() >> 32) % recent.size()];
      if (miss >= misses || missed_words[miss] != each.word) {
        missed_words[misses] = each.word;
        owner_.new_words_[misses] = {each.word, each.key, {}};
        miss = misses++;
      }
      each.span = kMostDeferred + 1 + miss;
    }

    size_t* miss_ends = &span_ends_[kMostDeferred + 1];
    span_ends_[0] = 0;
    miss_ends[0] = others.size();
    if (misses > 0) encode_misses(misses, miss_ends);
    interleave(deferred);
  }

  void encode_misses(size_t count, size_t* ends) {
    on_misses_({owner_.missed_words_.data(), count}, owner_.other_ids_, {ends + 1, count});
    const std::span words(owner_.new_words_.data(), count);
    for (size_t i = 0; i < count; ++i) {
      words[i].ids = owner_.other_ids_.items().subspan(ends[i], ends[i + 1] - ends[i]);
    }
    cache_ = owner_.remember(cache_, words);
    owner_.misses_ += count;
  }

  bool append_if_known(const Deferred& each, Buffer<TokenId>& out) {
    const bool is_token = each.word[0] == kTokenMark;
    owner_.words_ -= is_token ? 1 : 0;
    const auto ids = is_token ? std::span(next_token_++, 1) : cache_->find(each.word, each.key);
    if (!ids) return false;
    for (const TokenId id : *ids) out.push_back(id);
    return true;
  }

  void interleave(std::span<const Deferred> deferred) {
    Buffer<TokenId>& hits = owner_.hit_ids_;
    Buffer<TokenId>& others = owner_.other_ids_;
    const auto length = [&](size_t span) { return span_ends_[span + 1] - span_ends_[span]; };
    size_t total = hits.size();
    for (const Deferred& each : deferred) total += length(each.span);
    others.make_room(kCopyWidth);
    TokenId* out = ids_.make_room(total + kCopyWidth);
    size_t copied = 0;
    for (const Deferred& each : deferred) {
      out = copy_roughly(hits.data() + copied, each.hits_before - copied, out);
      out = copy_roughly(others.data() + span_ends_[each.span], length(each.span), out);
      copied = each.hits_before;
    }
    ids_.commit(copy_roughly(hits.data() + copied, hits.size() - copied, out));
    hits.clear();
  }

  WordEncoder& owner_;
  Cache* cache_;
  std::string_view text_;
  const TokenId* next_token_;
  Buffer<TokenId>& ids_;
  OnMisses on_misses_;

  // Word i of a batch is the bytes from edges_[i] to edges_[i + 1].
  std::array<size_t, kMostBatchWords + 1> edges_;
  std::array<WordKey, kMostBatchWords> keys_;
  std::array<const WordEntry*, kMostBatchWords> homes_;

  size_t deferred_count_ = 0;
  std::array<size_t, 2 * (kMostDeferred + 1)> span_ends_;
};

void WordEncoder::encode(const Chunk& chunk, Buffer<TokenId>& ids, OnMisses on_misses) {
  const auto run = [&]<class Cache>(Cache* cache) {
    vectorized([&] { Run<Cache>(*this, cache, chunk, ids, on_misses).encode(chunk.starts); });
  };
  shared_table_ ? run(shared_table_.get()) : run(&cache_);
}

WordCache* WordEncoder::remember(WordCache* cache, std::span<const CachedWord> words) {
  cache->insert(words);
  return cache;
}

SharedWordTable* WordEncoder::remember(SharedWordTable* cache, std::span<const CachedWord> words) {
  if (cache->insert(words)) return cache;
  shared_table_ = shared_cache_->join(/*full=*/cache);
  shared_table_->insert(words);
  return shared_table_.get();
}

void WordEncoder::join(SharedWordCache& shared_cache) {
  shared_cache_ = &shared_cache;
  shared_table_ = shared_cache.join();
}

void WordEncoder::finish_call() {
  shared_table_.reset();
  drop_if_large(other_ids_);
}

void WordEncoder::add_to(CacheStats& stats) const {
  stats.words += words_;
  stats.misses += misses_;
  cache_.add_to(stats);
}

}  // namespace hotops::tokenizer
