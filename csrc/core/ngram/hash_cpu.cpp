#include <stdexcept>
#include <string>
#include <vector>

#include "core/common/parallel_for.h"
#include "core/ngram/formula.h"
#include "core/ngram/hash.h"

namespace hotops::ngram {
namespace {

// Enough work to repay starting a thread.
constexpr int64_t kTableRowsPerTask = int64_t{1} << 17;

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

template <int kSpan>
void hash_positions(const HashConstants& constants, const TokenBatch& batch, int64_t* table_rows,
                    int threads) {
  const std::vector<Head> heads = read_heads(constants);
  std::vector<Window<kSpan>> groups(constants.width() / constants.heads);
  for (size_t group = 0; group < groups.size(); ++group) {
    groups[group] = read_multipliers<kSpan>(constants, static_cast<int>(group));
  }
  const Divisor row_length(batch.length);
  const auto reject = [&](int64_t id) { reject_id(id, constants.vocab_size); };

  const int64_t grain = ceil_div<int64_t>(kTableRowsPerTask, constants.width());
  parallel_for(batch.positions(), grain, threads, [&](int64_t begin, int64_t end) {
    int64_t* out = table_rows + begin * constants.width();
    for (int64_t position = begin; position < end; ++position) {
      const auto window = read_window<kSpan>(constants, batch, row_length, position, reject);
      const Head* head = heads.data();
      for (const Window<kSpan>& multipliers : groups) {
        const uint64_t mixed = mix<kSpan>(window, multipliers);
        for (int i = 0; i < constants.heads; ++i) *out++ = head++->table_row(mixed);
      }
    }
  });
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
