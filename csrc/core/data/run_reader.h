// Reads fixed-length runs of tokens from several streams, mixed and shuffled. The order is a pure
// function of the seed and the place in it, so it takes no memory and can start anywhere. Stored
// loader states rely on this order: it must not change.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/data/token_stream.h"

namespace hotops::data {

struct MixedStream {
  std::shared_ptr<const TokenStream> tokens;
  int64_t first_run;
  int64_t runs;
  int64_t runs_an_epoch;  // If that is more than `runs`, it starts again in a new order.
};

struct Shuffle {
  uint64_t seed;
  uint64_t epoch;
};

// The first place in an epoch's order, and how many places.
using Places = std::pair<int64_t, int64_t>;

class RunReader {
 public:
  RunReader(std::vector<MixedStream> streams, int64_t run_length);

  int64_t run_length() const { return run_length_; }

  // Writes one run for each place. `out` is [3, runs, run_length]: the ids, positions and labels.
  void read(std::span<const Places> places, std::optional<Shuffle> shuffle,
            std::span<int64_t> out) const;

 private:
  struct Run {
    const TokenStream* stream;
    int64_t first_token;
  };

  Run run_at(int64_t place, std::optional<Shuffle> shuffle) const;

  std::vector<MixedStream> streams_;
  int64_t run_length_;
  int64_t epoch_size_ = 0;
};

}  // namespace hotops::data
