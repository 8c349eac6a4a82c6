#include "core/data/run_reader.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace hotops::data {
namespace {

using Wide = unsigned __int128;

// SplitMix64's output function, on the sum of a key and a multiple of the value.
uint64_t keyed_hash(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// A pseudorandom permutation of [0, size). A Feistel network permutes the next power of 4, and is
// applied again until the result is in range ("cycle walking").
uint64_t permuted(uint64_t index, uint64_t size, uint64_t key) {
  constexpr int kRounds = 8;
  constexpr int kMinHalfBits = 4;  // Narrower networks favour some orders.
  const int half = std::max(kMinHalfBits, static_cast<int>(std::bit_width(size - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t low = index & mask;
      index = low << half | ((index >> half) ^ (keyed_hash(key, low * kRounds + round) & mask));
    }
  } while (index >= size);
  return index;
}

}  // namespace

RunReader::RunReader(std::vector<MixedStream> streams, int64_t run_length)
    : streams_(std::move(streams)), run_length_(run_length) {
  for (const MixedStream& stream : streams_) {
    if (!stream.tokens || run_length < 1 || stream.runs < 1 || stream.runs_an_epoch < 1) {
      throw std::invalid_argument("every stream must give at least one run");
    }
    epoch_size_ += stream.runs_an_epoch;
  }
}

// The first stream takes evenly spaced places, the second takes evenly spaced ones of the rest, and
// so on. So every stretch of the order holds the streams in their proportions.
RunReader::Run RunReader::run_at(int64_t place, std::optional<Shuffle> shuffle) const {
  if (place < 0 || place >= epoch_size_) throw std::out_of_range("the run is out of range");
  int64_t places = epoch_size_;
  for (size_t i = 0;; ++i) {
    const auto& [stream, first_run, runs, share] = streams_[i];
    const auto taken_before = [&, own = share](int64_t end) {
      return static_cast<int64_t>((Wide(end) * own + places / 2) / places);
    };
    const int64_t taken = taken_before(place);
    if (taken_before(place + 1) == taken) {
      place -= taken;
      places -= share;
      continue;
    }
    const Wide count = Wide(shuffle ? shuffle->epoch : 0) * share + taken;
    auto run = static_cast<uint64_t>(count % runs);
    if (shuffle) {
      const uint64_t key = keyed_hash(keyed_hash(shuffle->seed, 0), i);
      run = permuted(run, runs, keyed_hash(key, static_cast<uint64_t>(count / runs)));
    }
    return {stream.get(), (first_run + static_cast<int64_t>(run)) * run_length_};
  }
}

void RunReader::read(std::span<const Places> places, std::optional<Shuffle> shuffle,
                     std::span<int64_t> out) const {
  std::vector<Run> runs;
  for (const auto& [first, count] : places) {
    for (int64_t i = 0; i < count; ++i) runs.push_back(run_at(first + i, shuffle));
  }
  const size_t tokens = runs.size() * run_length_;
  if (out.size() != 3 * tokens) throw std::invalid_argument("the output has the wrong size");
  for (const Run& run : runs) run.stream->prefetch(run.first_token, run_length_);
  int64_t* ids = out.data();
  for (const Run& run : runs) {
    run.stream->read(run.first_token, run_length_, {ids, ids + tokens, ids + 2 * tokens});
    ids += run_length_;
  }
}

}  // namespace hotops::data
