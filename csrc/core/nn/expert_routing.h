// Moves rows between the tokens and the experts of a mixture. Each (token, choice) pair has one
// row, and the rows are sorted by expert, stably. A pair whose id is the number of experts is
// skipped: its row comes after the last expert's.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

struct ExpertSort {
  int pairs;
  int experts;
  const int64_t* ids;  // One out of range trips an assertion.
  int32_t* row_pairs;
  int32_t* pair_rows;  // -1 for a skipped pair
  int32_t* ends;       // of each expert's rows
};

void sort_by_expert_cuda(const ExpertSort& args, const AllocateFloats& allocate, Stream stream);

// Of two contiguous matrices, one with a row for each token and one with a row for each pair.
struct ExpertRows {
  int64_t tokens;
  int choices;
  int64_t width;
  DType type;
  const int32_t* pair_rows;
};

// Copies each token's row to the rows of its pairs, unless they are skipped.
void spread_to_experts_cuda(const ExpertRows& args, const void* tokens, void* rows, Stream stream);

// Each token's sum of weight * (row + bias) over its pairs, in float32 and in the pairs' order.
struct ExpertSum : ExpertRows {
  const void* rows;
  const float* weights;  // for each pair; may be absent
  const void* biases;    // a row for each expert; may be absent
  const int64_t* ids;
  void* output;
};

void sum_expert_rows_cuda(const ExpertSum& args, Stream stream);

}  // namespace hotops::nn
