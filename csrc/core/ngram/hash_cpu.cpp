#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"
#include "core/ngram/four_heads.h"
#include "core/ngram/hash.h"

namespace hotops::ngram {
namespace {

// The least work that is worth starting a thread for.
constexpr int64_t kTableRowsPerTask = int64_t{1} << 17;
constexpr int64_t kTile = 64;

void check_boundaries(const TokenBatch& batch) {
  for (int64_t index = 0; index <= batch.documents; ++index) {
    if (is_valid_boundary(batch, index)) continue;
    throw std::invalid_argument("ngram_hash: expected cu_seqlens to rise from 0 to the batch's " +
                                std::to_string(batch.positions()) + " positions, but entry " +
                                std::to_string(index) + " is " +
                                std::to_string(batch.cu_seqlens(0, index)));
  }
}

std::vector<Head> read_heads(const HashConstants& constants) {
  std::vector<Head> heads(constants.width());
  for (int column = 0; column < constants.width(); ++column) {
    if (constants.primes[column] < 1) {
      throw std::invalid_argument("ngram_hash: expected positive primes, but got " +
                                  std::to_string(constants.primes[column]));
    }
    heads[column] = read_head(constants, column);
  }
  return heads;
}

[[noreturn]] void reject_id(int64_t id, int64_t vocab_size) {
  throw std::out_of_range("ngram_hash: expected the ids in input_ids and history to be from 0 to " +
                          std::to_string(vocab_size - 1) + ", but got " + std::to_string(id));
}

// Packs the heads of each layer and order into SIMD sets of four. The rest use scalar code.
std::vector<FourHeads> read_fours(const HashConstants& constants) {
  std::vector<FourHeads> fours;
  const int64_t* primes = constants.primes;
  if (*std::max_element(primes, primes + constants.width()) > FourHeads::kLargestPrime) return {};
  for (int first = 0; first < constants.width(); first += constants.heads) {
    for (int i = 0; i + FourHeads::kCount <= constants.heads; i += FourHeads::kCount) {
      fours.emplace_back(primes + first + i, constants.offsets + first + i);
    }
  }
  return fours;
}

// Calls body(window) for each position. Within a sequence, the window slides by one id.
template <int kSpan, class Body>
void for_each_window(const HashConstants constants, const TokenBatch batch, int64_t position,
                     int64_t end, const Body& body) {
  const Divisor row_length(batch.length);
  const auto reject = [&](int64_t id) { reject_id(id, constants.vocab_size); };
  while (position < end) {
    const int64_t row = position / batch.length;
    const int64_t row_start = row * batch.length;
    int64_t stop = std::min(end, row_start + batch.length);
    if (batch.cu_seqlens) {
      const int64_t document = find_document(batch, position);
      stop = document < batch.documents ? std::min(stop, batch.cu_seqlens(0, document + 1))
                                        : position + 1;
    }
    Window<kSpan> window = read_window<kSpan>(constants, batch, row_length, position, reject);
    body(window);
    for (++position; position < stop; ++position) {
      const int64_t column = position - row_start;
      if (batch.mask && batch.mask(row, column) == 0) break;
      if (constants.pad_is_eos && batch.ids(row, column - 1) == constants.pad_id) break;
      const int64_t id = batch.ids(row, column);
      if (id < 0 || id >= constants.vocab_size) reject(id);
      for (int back = kSpan - 1; back > 0; --back) window[back] = window[back - 1];
      window[0] = constants.token_map != nullptr ? constants.token_map[id] : id;
      body(window);
    }
  }
}

template <int kSpan>
void hash_positions(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
                    int threads) {
  const std::vector<Head> heads = read_heads(constants);
  const std::vector<FourHeads> fours = read_fours(constants);
  std::vector<Window<kSpan>> groups(constants.width() / constants.heads);
  for (size_t group = 0; group < groups.size(); ++group) {
    groups[group] = read_multipliers<kSpan>(constants, static_cast<int>(group));
  }

  const int width = constants.width();
  const int in_fours = static_cast<int>(fours.size() / groups.size()) * FourHeads::kCount;
  // Each stage is its own short loop over a tile of positions, so that their latencies overlap.
  const auto hash_tile = [&](int64_t begin, int count) {
    std::array<Window<kSpan>, kTile> windows;
    Window<kSpan>* next = windows.data();
    for_each_window<kSpan>(constants, batch, begin, begin + count,
                           [&](const Window<kSpan>& window) { *next++ = window; });
    const FourHeads* four = fours.data();
    for (int first = 0; first < width; first += constants.heads) {
      const Window<kSpan> multipliers = groups[first / constants.heads];
      std::array<uint64_t, kTile> mixes;
      std::array<Limbs, kTile> limbs;
      for (int i = 0; i < count; ++i) mixes[i] = mix<kSpan>(windows[i], multipliers);
      for (int i = 0; i < count; ++i) limbs[i] = Limbs(mixes[i]);
      const int64_t stride = width;
      int64_t* const out = table_rows + begin * stride;
      int column = first;
      for (; column < first + in_fours; column += FourHeads::kCount) {
        const FourHeads held = *four++;
        for (int i = 0; i < count; ++i) held.write_rows(limbs[i], out + i * stride + column);
      }
      for (; column < first + constants.heads; ++column) {
        const Head head = heads[column];
        for (int i = 0; i < count; ++i) out[i * stride + column] = head.table_row(mixes[i]);
      }
    }
  };
  const auto hash_range = [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kTile)
      hash_tile(begin, static_cast<int>(std::min(kTile, end - begin)));
  };
  const int64_t grain = ceil_div<int64_t>(kTableRowsPerTask, constants.width());
  parallel_for(batch.positions(), grain, threads,
               [&](int64_t begin, int64_t end) { vectorized([&] { hash_range(begin, end); }); });
}

}  // namespace

void hash_cpu(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
              int threads) {
  if (batch.positions() == 0) return;
  if (batch.cu_seqlens) check_boundaries(batch);
  with_span(constants.max_order, [&](auto span) {
    hash_positions<decltype(span)::value>(constants, batch, table_rows, threads);
  });
}

}  // namespace hotops::ngram
