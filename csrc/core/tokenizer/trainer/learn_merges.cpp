// The distinct words are concatenated, with one cell for each byte, and each pair lists the cells
// where it starts. A merge visits only those cells, so its cost doesn't depend on word lengths.
//
// All occurrences of a pair appear in a single step: the merge that creates the newer of its two
// symbols. So a pair's list is written once and in order, its count can only fall afterwards, and
// no hash table of pairs is needed.
#include "core/tokenizer/trainer/learn_merges.h"

#include <algorithm>
#include <queue>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "core/tokenizer/buffer.h"

namespace hotops::tokenizer {
namespace {

using Position = uint32_t;
using PairId = uint32_t;
constexpr uint32_t kNone = UINT32_MAX;
// Each byte creates at most two pairs, whose ids must fit in a PairId.
constexpr size_t kMaxBytes = 2'000'000'000;
constexpr size_t kCellsBetweenReports = 1 << 16;
constexpr size_t kPrefetchDistance = 16;

struct Cell {
  int64_t weight;     // how often its word was seen
  PairId pair;        // kNone inside a symbol, and at a word's last symbol
  Position previous;  // where the symbol before starts
};

struct Pair {
  SymbolPair symbols;
  int64_t count = 0;
  // Its range in positions_. Positions that have since gone to another pair stay in the list.
  size_t first = 0;
  size_t position_count = 0;
};

struct Candidate {
  int64_t count;  // when it was queued
  SymbolPair symbols;
  PairId pair;

  bool operator<(const Candidate& other) const {
    return std::tie(count, other.symbols) < std::tie(other.count, symbols);
  }
};

class Learner {
 public:
  Learner(int64_t min_frequency, TrainingProgress progress)
      : min_frequency_(std::max<int64_t>(min_frequency, 1)), progress_(progress) {}

  void add_words(const WordCounts& words, const SymbolOfByte& symbol_of_byte) {
    std::vector<PairId> byte_pairs(256 * 256, kNone);
    cells_.make_room(words.bytes());
    words.for_each([&](std::string_view word, int64_t count) {
      for (size_t i = 0; i < word.size(); ++i) {
        const auto here = static_cast<Position>(cells_.size());
        cells_.push_back({count, kNone, i > 0 ? here - 1 : kNone});
        report_periodically(here);
        if (i == 0) continue;
        const Symbol left = symbol_of_byte[static_cast<uint8_t>(word[i - 1])];
        const Symbol right = symbol_of_byte[static_cast<uint8_t>(word[i])];
        add_pair(here - 1, byte_pairs[left * 256 + right], {left, right});
      }
    });
  }

  std::vector<SymbolPair> learn(int64_t max_merges) {
    while (std::ssize(merges_) < max_merges) {
      queue_new_pairs();
      const PairId best = pop_most_frequent();
      if (best == kNone) break;
      merge(best);
    }
    return std::move(merges_);
  }

 private:
  Cell& cell(Position position) { return cells_.data()[position]; }

  void report_periodically(size_t step) const {
    if (step % kCellsBetweenReports == 0) progress_(std::ssize(merges_));
  }

  // Records that `symbols` start at `position`. `id` is kNone if this is their first occurrence.
  void add_pair(Position position, PairId& id, SymbolPair symbols) {
    if (id == kNone) {
      id = static_cast<PairId>(pairs_.size());
      pairs_.push_back({symbols});
    }
    cell(position).pair = id;
    pairs_[id].count += cell(position).weight;
    ++pairs_[id].position_count;
    placed_.push_back({id, position});
  }

  // Removes the pair that starts at `position`, and returns its symbols.
  SymbolPair remove_pair(Position position) {
    Pair& pair = pairs_[std::exchange(cell(position).pair, kNone)];
    pair.count -= cell(position).weight;
    return pair.symbols;
  }

  // Groups the last step's positions by pair and queues the new pairs, except those too rare to
  // merge.
  void queue_new_pairs() {
    size_t end = positions_.size();
    for (; first_new_pair_ < pairs_.size(); ++first_new_pair_) {
      Pair& pair = pairs_[first_new_pair_];
      ending_in_newest_[pair.symbols[0]] = starting_with_newest_[pair.symbols[1]] = kNone;
      if (pair.count < min_frequency_) continue;
      pair.first = end;
      end += std::exchange(pair.position_count, 0);
      queue_.push({pair.count, pair.symbols, first_new_pair_});
    }
    positions_.make_room(end - positions_.size());
    positions_.commit(positions_.data() + end);
    for (size_t i = 0; i < placed_.size(); ++i) {
      report_periodically(i + 1);
      const auto [id, position] = placed_.data()[i];
      Pair& pair = pairs_[id];
      if (pair.count >= min_frequency_)
        positions_.data()[pair.first + pair.position_count++] = position;
    }
    placed_.clear();
  }

  PairId pop_most_frequent() {
    while (!queue_.empty()) {
      Candidate top = queue_.top();
      queue_.pop();
      const int64_t count = pairs_[top.pair].count;
      if (count == top.count) return top.pair;
      top.count = count;
      if (count >= min_frequency_) queue_.push(top);
    }
    return kNone;
  }

  void merge(PairId id) {
    const auto [left, right] = pairs_[id].symbols;
    const auto merged = static_cast<Symbol>(lengths_.size());
    lengths_.push_back(lengths_[left] + lengths_[right]);
    ending_in_newest_.push_back(kNone);
    starting_with_newest_.push_back(kNone);

    // In ascending order, so that "aaa" becomes "aa" and "a", as it will when it is encoded.
    const auto positions = positions_.items().subspan(pairs_[id].first, pairs_[id].position_count);
    for (size_t i = 0; i < positions.size(); ++i) {
      report_periodically(i);
      if (i + kPrefetchDistance < positions.size()) {
        __builtin_prefetch(&cell(positions[i + kPrefetchDistance]));
      }
      const Position start = positions[i];
      if (cell(start).pair != id) continue;
      remove_pair(start);
      if (const Position previous = cell(start).previous; previous != kNone) {
        const Symbol before = remove_pair(previous)[0];
        add_pair(previous, ending_in_newest_[before], {before, merged});
      }
      if (const Position middle = start + lengths_[left]; cell(middle).pair != kNone) {
        const Symbol after = remove_pair(middle)[1];
        add_pair(start, starting_with_newest_[after], {merged, after});
        cell(start + lengths_[merged]).previous = start;
      }
    }
    merges_.push_back({left, right});
  }

  struct Placement {
    PairId pair;
    Position position;
  };

  int64_t min_frequency_;
  TrainingProgress progress_;
  std::vector<SymbolPair> merges_;
  Buffer<Cell> cells_;
  std::vector<Pair> pairs_;
  Buffer<Position> positions_;
  std::priority_queue<Candidate> queue_;

  // Indexed by symbol: its length in bytes, and the pairs that it forms with the newest symbol.
  std::vector<uint32_t> lengths_ = std::vector<uint32_t>(256, 1);
  std::vector<PairId> ending_in_newest_ = std::vector<PairId>(256, kNone);
  std::vector<PairId> starting_with_newest_ = std::vector<PairId>(256, kNone);

  // What the last step added.
  PairId first_new_pair_ = 0;
  Buffer<Placement> placed_;
};

}  // namespace

std::vector<SymbolPair> learn_merges(WordCounts words, const SymbolOfByte& symbol_of_byte,
                                     int64_t max_merges, int64_t min_frequency,
                                     TrainingProgress progress) {
  if (words.bytes() > kMaxBytes) {
    throw std::invalid_argument("texts: expected at most 2 GB of distinct words, got " +
                                std::to_string(words.bytes()) + " bytes; train on a sample");
  }
  Learner learner(min_frequency, progress);
  learner.add_words(std::exchange(words, {}), symbol_of_byte);
  return learner.learn(max_merges);
}

}  // namespace hotops::tokenizer
