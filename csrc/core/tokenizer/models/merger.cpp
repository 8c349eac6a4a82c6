#include "core/tokenizer/models/merger.h"

#include <array>
#include <functional>

#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

using Rank = MergeRanks::Rank;
constexpr Rank kNoMerge = MergeRanks::kNoMerge;

// A candidate packs a rank above a position in the word, so the minimum is the next merge.
constexpr int kPositionBits = 32 - MergeRanks::kRankBits;
constexpr uint32_t kNoCandidate = kNoMerge << kPositionBits;
// Scanning for the minimum is quadratic, but with SIMD it beats a heap up to this many symbols.
constexpr size_t kMaxScanned = 512;
constexpr size_t kScanWidth = 32;
static_assert(kMaxScanned <= 1 << kPositionBits);

// kPositions[n] is 0, 1, ..., n - 1 followed by all-ones values, which mask the lanes past a word.
constexpr auto kPositions = [] {
  std::array<std::array<uint32_t, kScanWidth>, kScanWidth + 1> positions{};
  for (size_t left = 0; left <= kScanWidth; ++left) {
    for (size_t i = 0; i < kScanWidth; ++i) positions[left][i] = i < left ? i : UINT32_MAX;
  }
  return positions;
}();

}  // namespace

// Each merge in a word depends on the previous one and is a CPU cache miss. So a group of words is
// merged in rounds of one merge for each word, in short branchless loops whose misses overlap.
class Merger::Group {
 public:
  static constexpr size_t kMaxWords = 128;
  static constexpr size_t kMaxSymbols = 4096;

  Group(const Merger& merger, TokenId* ids) : merger_(merger), ids_(ids) {}

  bool has_room(size_t symbols) const {
    return active_ < kMaxWords && symbols <= kMaxScanned && size_ + symbols <= kMaxSymbols;
  }

  void add(size_t symbols) {
    words_[active_] = {size_, static_cast<uint32_t>(size_ + symbols), 0};
    active_ += symbols > 1 ? 1 : 0;
    size_ += symbols;
  }

  void merge() {
    if (active_ == 0) return;
    rank_first_pairs();
    while (choose_merges()) {
      apply_merges();
      merger_.rank_of_.look_up({pairs_.data(), 2 * active_},
                               [&](size_t i, Rank rank) { set_rank(pair_positions_[i], rank); });
    }
  }

 private:
  struct Word {
    uint32_t begin;
    uint32_t end;
    uint32_t best;
  };

  void set_rank(size_t position, Rank rank) { ranks_[position] = rank << kPositionBits; }

  void rank_first_pairs() {
    for (size_t base = 0; base + 1 < size_; base += pairs_.size()) {
      const size_t count = std::min(pairs_.size(), size_ - 1 - base);
      for (size_t i = 0; i < count; ++i) {
        pairs_[i] = merger_.rank_of_.prepare(ids_[base + i], ids_[base + i + 1]);
      }
      merger_.rank_of_.look_up({pairs_.data(), count},
                               [&](size_t i, Rank rank) { set_rank(base + i, rank); });
    }
    std::fill_n(&ranks_[size_ - 1], kScanWidth + 1, kNoCandidate);
    for (size_t i = 0; i < active_; ++i) ranks_[words_[i].end - 1] = kNoCandidate;
    std::fill_n(lengths_.data(), size_ + 1, 1);
  }

  uint32_t best_candidate(const Word& word) const {
    uint32_t best = UINT32_MAX;
    uint32_t base = word.begin;
    do {
      const auto& positions = kPositions[std::min<size_t>(word.end - base, kScanWidth)];
      const uint32_t* ranks = &ranks_[base];
      uint32_t least = UINT32_MAX;
#pragma GCC unroll 4
      for (size_t i = 0; i < kScanWidth; ++i) least = std::min(least, ranks[i] | positions[i]);
      best = std::min(best, least | (base - word.begin));
      base += kScanWidth;
    } while (base < word.end);
    return best;
  }

  // Drops the words that are finished, and tells whether any is left.
  bool choose_merges() {
    size_t kept = 0;
    for (size_t i = 0; i < active_; ++i) {
      Word word = words_[i];
      word.best = best_candidate(word);
      const size_t is_left = word.best < kNoCandidate ? 1 : 0;
      __builtin_prefetch(&merger_.merged_by_rank_[(word.best >> kPositionBits) * is_left]);
      words_[kept] = word;
      kept += is_left;
    }
    active_ = kept;
    return kept > 0;
  }

  void apply_merges() {
    uint16_t* lengths = &lengths_[1];
    for (size_t i = 0; i < active_; ++i) {
      const Word word = words_[i];
      const ptrdiff_t at = word.begin + word.best % (1 << kPositionBits);
      const ptrdiff_t absorbed = at + lengths[at];
      const ptrdiff_t end = absorbed + lengths[absorbed];
      lengths[at] = lengths[end - 1] = end - at;
      const TokenId merged = merger_.merged_by_rank_[word.best >> kPositionBits];
      ids_[at] = merged;
      ids_[absorbed] = kNoToken;
      ranks_[absorbed] = kNoCandidate;

      // At the edge of a word, use the absorbed symbol as a dummy neighbour: it never merges.
      const ptrdiff_t previous = select(at == word.begin, absorbed, at - lengths[at - 1]);
      const ptrdiff_t next = select(end == word.end, absorbed, end);
      pairs_[2 * i] = merger_.rank_of_.prepare(ids_[previous], merged);
      pairs_[2 * i + 1] = merger_.rank_of_.prepare(merged, ids_[next]);
      pair_positions_[2 * i] = previous;
      pair_positions_[2 * i + 1] = at;
    }
  }

  // A branchless select. The compiler would turn ?: into an unpredictable branch.
  static ptrdiff_t select(bool condition, ptrdiff_t chosen, ptrdiff_t other) {
    return other ^ ((chosen ^ other) & -static_cast<ptrdiff_t>(condition));
  }

  const Merger& merger_;
  TokenId* ids_;
  uint32_t size_ = 0;
  size_t active_ = 0;
  std::array<Word, kMaxWords> words_;
  // The shifted rank of the pair that starts at each token.
  std::array<uint32_t, kMaxSymbols + kScanWidth> ranks_;
  // Token lengths in symbols, offset by one index. A length is stored at the token's first and last
  // symbol, so that both neighbours can be found, as in a doubly linked list.
  std::array<uint16_t, kMaxSymbols + 1> lengths_;
  std::array<MergeRanks::Query, 2 * kMaxWords> pairs_;
  std::array<uint16_t, 2 * kMaxWords> pair_positions_;
};

Merger::Merger(std::vector<Merge> merges) : rank_of_(merges), merges_(std::move(merges)) {
  merged_by_rank_.resize(merges_.size() + 1);
  std::ranges::transform(merges_, merged_by_rank_.begin(), &Merge::merged);
}

void Merger::merge(TokenId* ids, size_t begin, std::span<const size_t> ends,
                   Buffer<uint64_t>& workspace) const {
  for (auto end = ends.begin(); end != ends.end();) {
    if (*end - begin > kMaxScanned) {
      merge_by_heap(ids + begin, *end - begin, workspace);
      begin = *end++;
      continue;
    }
    vectorized([&] {
      Group group(*this, ids + begin);
      for (; end != ends.end() && group.has_room(*end - begin); begin = *end++) {
        group.add(*end - begin);
      }
      group.merge();
    });
  }
}

void Merger::merge_and_compact(Buffer<TokenId>& ids, size_t begin, std::span<size_t> ends,
                               Buffer<uint64_t>& workspace) const {
  TokenId* symbols = ids.data();
  merge(symbols, begin, ends, workspace);
  size_t kept = begin;
  for (size_t& end : ends) {
    for (; begin < end; ++begin) {
      const TokenId id = symbols[begin];
      symbols[kept] = id;
      kept += id != kNoToken ? 1 : 0;
    }
    end = kept;
  }
  ids.commit(symbols + kept);
}

void Merger::merge_by_heap(TokenId* ids, size_t count, Buffer<uint64_t>& workspace) const {
  // A merge takes one candidate and adds two, so the heap never holds more than 2 * count.
  uint64_t* lengths = workspace.make_room(3 * count);
  uint64_t* heap = lengths + count;
  uint64_t* heap_end = heap;
  const auto rank_at = [&](size_t i) {
    const bool has_pair = ids[i] != kNoToken && i + lengths[i] < count;
    return has_pair ? rank_of_(ids[i], ids[i + lengths[i]]) : kNoMerge;
  };
  const auto offer = [&](size_t i) {
    const Rank rank = rank_at(i);
    if (rank == kNoMerge) return;
    *heap_end++ = uint64_t{rank} << 32 | i;
    std::push_heap(heap, heap_end, std::greater());
  };

  std::fill_n(lengths, count, 1);
  for (size_t i = 0; i < count; ++i) offer(i);
  while (heap_end != heap) {
    std::pop_heap(heap, heap_end--, std::greater());
    const auto rank = static_cast<Rank>(*heap_end >> 32);
    const size_t at = static_cast<uint32_t>(*heap_end);
    if (rank_at(at) != rank) continue;  // Stale: a neighbouring merge came first.

    const size_t absorbed = at + lengths[at];
    const size_t length = lengths[at] + lengths[absorbed];
    ids[at] = merged_by_rank_[rank];
    ids[absorbed] = kNoToken;
    lengths[at] = lengths[at + length - 1] = length;
    offer(at);
    if (at > 0) offer(at - lengths[at - 1]);
  }
}

}  // namespace hotops::tokenizer
