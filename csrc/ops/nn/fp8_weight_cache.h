// Keeps each weight's FP8 copy, so that it is quantised once for each change.
//
// The host can't tell when a weight changes: a write through `.data`, a graph's replay and another
// process leave no trace. So a kernel compares each row's fingerprint with the one it had, and
// quantises the rows that differ. A copy is then right for any weight of its shape, and finding the
// wrong one would only cost time.
#pragma once

#include "ops/nn/fp8_rows.h"

namespace hotops::ops {

// From now on, the weight's copy is kept for as long as this tensor lives, or its base if it is a
// view.
void cache_fp8_weight(const at::Tensor& weight);

// A receipt records when a layer last used its weight's copy. If nothing else has used the copy
// since the forward pass, the backward pass takes it without reading the weight again, as it would
// take autocast's copy. A receipt is a tensor so that activation checkpointing replaces it with
// that of the repeated forward pass.
at::Tensor blank_fp8_receipt();

// The weight's rows, padded to aligned sizes and quantised.
Fp8Matrix fp8_weight(const at::Tensor& weight, const at::Tensor& receipt = {});

void clear_fp8_weight_cache();
// Turning it off clears it.
void set_fp8_weight_cache(bool enabled);

}  // namespace hotops::ops
