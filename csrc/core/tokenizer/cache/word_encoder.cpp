// The encoder's inner loop. Each batch of words takes three almost branchless passes: list the
// words' ends, hash the words and prefetch their entries, then copy out the ids. A word whose ids
// aren't inline in its home slot is deferred. Deferred words are resolved together, so that their
// CPU cache misses overlap, and their ids are then interleaved with the others.
#include "core/tokenizer/cache/word_encoder.h"

#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kFlushHitIds = 4096;
constexpr size_t kCopyWidth = 8;

// Stops the compiler from vectorizing the stores in list_bits, where scalar stores are faster.
size_t in_register(size_t value) {
  asm("" : "+r"(value));
  return value;
}

// Writes the positions of the set bits and returns their end. It writes eight at a time, so that
// the trip count is predictable, and leaves garbage after the end.
size_t* list_bits(uint64_t bits, size_t base, size_t* out) {
  size_t* end = out + std::popcount(bits);
  const auto write_eight = [&] {
    for (int i = 0; i < 8; ++i) {
      // Setting the top bit lets countr_zero skip its check for 0.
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
TokenId* copy_with_overrun(const TokenId* ids, size_t count, TokenId* out) {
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
      if (block == starts.size() || deferred_count_ >= kFlushDeferred ||
          owner_.hit_ids_.size() >= kFlushHitIds) {
        resolve_deferred();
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
    // The words to defer, each as (hit ids before it) * kMaxBatchWords + (its index).
    std::array<uint32_t, kMaxBatchWords> others;
    size_t other_count = 0;
    for (size_t i = 0; i < words; ++i) {
      const WordEntry& entry = Cache::candidate(homes_[i], keys_[i]);
      static_assert(WordEntry::kInlineIds == 3);
      const size_t is_other = (Cache::difference(entry, keys_[i]) | entry.count >> 2) != 0 ? 1 : 0;
      const size_t length = entry.count & (is_other - 1);
      // One 16-byte copy, the count included; the next word overwrites the excess.
      std::memcpy(out + count, reinterpret_cast<const char*>(&entry) + sizeof(WordKey), 16);
      others[other_count] = count * kMaxBatchWords + i;
      other_count += is_other;
      count += length;
    }
    hits.commit(out + count);

    for (const uint32_t other : std::span(others).first(other_count)) {
      const size_t i = other % kMaxBatchWords;
      const std::string_view word(text_.data() + edges_[i], edges_[i + 1] - edges_[i]);
      WordKey key = keys_[i];
      if (word.size() >= WordKey::kBytes) {
        key = WordKey::of_long(word);
        __builtin_prefetch(&cache_->home(key));
      } else {
        __builtin_prefetch(homes_[i] + 1);  // The next slot to probe.
      }
      owner_.deferred_[deferred_count_++] = {word, key, other / kMaxBatchWords, 0};
    }
  }

  void resolve_deferred() {
    const std::span deferred(owner_.deferred_.data(), std::exchange(deferred_count_, 0));
    Buffer<TokenId>& others = owner_.other_ids_;
    others.clear();
    for (const Deferred& each : deferred) cache_->prefetch_overflow(each.key);

    // `others` holds the ids of the words found in the cache first, and then those of the misses.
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
      each.span = kMaxDeferred + 1 + miss;
    }

    size_t* miss_ends = &span_ends_[kMaxDeferred + 1];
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
    cache_ = owner_.insert_words(cache_, words);
    owner_.misses_ += count;
  }

  bool append_if_known(const Deferred& each, Buffer<TokenId>& out) {
    const bool is_token = each.word[0] == kTokenPlaceholder;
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
      out = copy_with_overrun(hits.data() + copied, each.hits_before - copied, out);
      out = copy_with_overrun(others.data() + span_ends_[each.span], length(each.span), out);
      copied = each.hits_before;
    }
    ids_.commit(copy_with_overrun(hits.data() + copied, hits.size() - copied, out));
    hits.clear();
  }

  WordEncoder& owner_;
  Cache* cache_;
  std::string_view text_;
  const TokenId* next_token_;
  Buffer<TokenId>& ids_;
  OnMisses on_misses_;

  // Word i of a batch is the bytes from edges_[i] to edges_[i + 1].
  std::array<size_t, kMaxBatchWords + 1> edges_;
  std::array<WordKey, kMaxBatchWords> keys_;
  std::array<const WordEntry*, kMaxBatchWords> homes_;

  size_t deferred_count_ = 0;
  std::array<size_t, 2 * (kMaxDeferred + 1)> span_ends_;
};

void WordEncoder::encode(const Chunk& chunk, Buffer<TokenId>& ids, OnMisses on_misses) {
  const auto run = [&]<class Cache>(Cache* cache) {
    vectorized([&] { Run<Cache>(*this, cache, chunk, ids, on_misses).encode(chunk.starts); });
  };
  shared_table_ ? run(shared_table_.get()) : run(&cache_);
}

WordCache* WordEncoder::insert_words(WordCache* cache, std::span<const CachedWord> words) {
  cache->insert(words);
  return cache;
}

SharedWordTable* WordEncoder::insert_words(SharedWordTable* cache,
                                           std::span<const CachedWord> words) {
  if (cache->insert(words)) return cache;
  shared_table_ = shared_cache_->attach(/*full=*/cache);
  shared_table_->insert(words);
  return shared_table_.get();
}

void WordEncoder::attach(SharedWordCache& shared_cache) {
  shared_cache_ = &shared_cache;
  shared_table_ = shared_cache.attach();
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
