// The encoder's inner loop. Words go through it a batch at a time, in three passes with hardly a
// branch: list their ends, hash them and prefetch their entries, then copy the ids out. A word that
// its first entry doesn't settle is put off, so that the cache misses of many such words overlap.
#include "core/tokenizer/word_encoder.h"

#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

using Key = WordCache::Key;
constexpr size_t kKeyBytes = WordCache::kKeyBytes;
constexpr size_t kEnoughHitIds = 4096;
constexpr size_t kCopyWidth = 8;

// Lists the positions of the set bits. It writes them eight at a time, so that the loop's length is
// predictable, and leaves garbage after the end that it returns.
size_t* list_bits(uint64_t bits, size_t base, size_t* out) {
  size_t* end = out + std::popcount(bits);
  const auto write_eight = [&] {
    for (int i = 0; i < 8; ++i) {
      // The top bit spares countr_zero its test for 0.
      *out++ = base + std::countr_zero(bits | uint64_t{1} << 63);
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

class WordEncoder::Run {
 public:
  Run(WordEncoder& owner, const Passage& passage, Buffer<TokenId>& ids, OnMisses on_misses)
      : owner_(owner),
        cache_(owner.cache_),
        shared_(owner.shared_),
        text_(passage.text),
        next_token_(passage.tokens),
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
    const WordCache::Entry* entries = cache_.entries().data();
    const size_t mask = cache_.entries().size() - 1;
    const auto set_key = [&](size_t i, const char* bytes) {
      const Key key = WordCache::short_key(bytes, edges_[i + 1] - edges_[i]);
      keys_[i] = key;
      homes_[i] = &entries[key.hash() & mask];
      __builtin_prefetch(homes_[i]);
    };
    for (; words > 0 && edges_[words - 1] + kKeyBytes > text_.size(); --words) {
      std::array<char, kKeyBytes> padded{};
      text_.copy(padded.data(), kKeyBytes, edges_[words - 1]);
      set_key(words - 1, padded.data());
    }
    const char* text = text_.data();
    for (size_t i = 0; i < words; ++i) set_key(i, text + edges_[i]);
  }

  void copy_hits(size_t words) {
    Buffer<TokenId>& hits = owner_.hit_ids_;
    hits.make_room(words * WordCache::kInlineIds + kCopyWidth);
    TokenId* out = hits.data();
    size_t count = hits.size();
    std::array<uint32_t, kMostBatchWords> others;  // Each is the hits before it, and its index.
    size_t other_count = 0;
    for (size_t i = 0; i < words; ++i) {
      const WordCache::Entry& entry = *homes_[i];
      static_assert(WordCache::kInlineIds == 3);
      const size_t is_other = (entry.key.difference(keys_[i]) | entry.count >> 2) != 0 ? 1 : 0;
      const size_t length = entry.count & (is_other - 1);
      // One 16-byte copy, the count included; the next word overwrites the excess.
      std::memcpy(out + count, reinterpret_cast<const char*>(&entry) + sizeof(Key), 16);
      others[other_count] = count * kMostBatchWords + i;
      other_count += is_other;
      count += length;
    }
    hits.commit(out + count);

    for (const uint32_t other : std::span(others).first(other_count)) {
      const size_t i = other % kMostBatchWords;
      const std::string_view word(text_.data() + edges_[i], edges_[i + 1] - edges_[i]);
      Key key = keys_[i];
      if (word.size() >= kKeyBytes) {
        key = WordCache::long_key(word);
        __builtin_prefetch(&cache_.home(key));
      }
      owner_.deferred_[deferred_count_++] = {word, key, other / kMostBatchWords, 0};
    }
  }

  void settle_deferred() {
    const std::span deferred(owner_.deferred_.data(), std::exchange(deferred_count_, 0));
    Buffer<TokenId>& others = owner_.other_ids_;
    others.clear();
    for (const Deferred& each : deferred) cache_.prefetch_overflow(each.key);
    if (shared_ != nullptr) {
      for (const Deferred& each : deferred) shared_->prefetch(each.key.hash());
    }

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
        missed_keys_[misses] = &each.key;
        miss = misses++;
      }
      each.span = kMostDeferred + 1 + miss;
    }

    size_t* miss_ends = &span_ends_[kMostDeferred + 1];
    span_ends_[0] = 0;
    miss_ends[0] = others.size();
    if (misses > 0) on_misses_({missed_words.data(), misses}, others, {miss_ends + 1, misses});
    for (size_t i = 0; i < misses; ++i) {
      const auto ids = others.items().subspan(miss_ends[i], miss_ends[i + 1] - miss_ends[i]);
      cache_.insert(missed_words[i], *missed_keys_[i], ids);
      if (shared_ != nullptr) shared_->insert(missed_words[i], missed_keys_[i]->hash(), ids);
    }
    owner_.misses_ += misses;
    interleave(deferred);
  }

  bool append_if_known(const Deferred& each, Buffer<TokenId>& out) {
    const bool is_token = each.word[0] == kTokenMark;
    owner_.words_ -= is_token ? 1 : 0;
    if (const auto ids =
            is_token ? std::span(next_token_++, 1) : cache_.find(each.word, each.key)) {
      for (const TokenId id : *ids) out.push_back(id);
      return true;
    }
    if (shared_ == nullptr) return false;
    const size_t start = out.size();
    if (!shared_->find(each.word, each.key.hash(), out)) {
      shared_->prefetch_to_write(each.key.hash());
      return false;
    }
    cache_.insert(each.word, each.key, out.items().subspan(start));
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
  WordCache& cache_;
  SharedWords* shared_;
  std::string_view text_;
  const TokenId* next_token_;
  Buffer<TokenId>& ids_;
  OnMisses on_misses_;

  // Word i of a batch is the bytes from edges_[i] to edges_[i + 1].
  std::array<size_t, kMostBatchWords + 1> edges_;
  std::array<Key, kMostBatchWords> keys_;
  std::array<const WordCache::Entry*, kMostBatchWords> homes_;

  size_t deferred_count_ = 0;
  std::array<const Key*, kMostDeferred> missed_keys_;
  std::array<size_t, 2 * (kMostDeferred + 1)> span_ends_;
};

void WordEncoder::encode(const Passage& passage, Buffer<TokenId>& ids, OnMisses on_misses) {
  vectorized([&] { Run(*this, passage, ids, on_misses).encode(passage.starts); });
}

void WordEncoder::share_with(SharedWords* shared) {
  shared_ = shared;
  if (shared == nullptr) return;
  shared->prepare_a_page();
  // Small pages are slow to come by while many threads ask for them.
  cache_.reserve(kHugePageBytes);
}

void WordEncoder::add_to(CacheStats& stats) const {
  stats.words += words_;
  stats.misses += misses_;
  cache_.add_to(stats);
}

}  // namespace hotops::tokenizer
