// What Engram adds to each branch: u + silu(conv(rms_norm(u))), for u = gate * value. As u is a
// multiple of the value, so is its norm, and neither is ever stored.
#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::ngram {

inline constexpr int kMaxTaps = 4;

struct Mix {
  int64_t batch;
  int64_t length;
  int branches;
  int width;
  const float* gates;        // [batch, length, branches]
  ConstBuffer value;         // [batch, length, width]
  int tap_count;             // 0 for u alone
  const float* taps;         // [branches, width, tap_count], oldest first
  const int64_t* documents;  // [batch, length]; may be absent
  int64_t dilation;
  float epsilon;
  float* mean_squares;  // [batch, length], of the value. The forward pass writes them.

  // A thread processes a chain of this many tokens, each one dilation after the last.
  static constexpr int kChainTokens = 64;

  HOTOPS_HOST_DEVICE int64_t chains_per_residue() const {
    return ceil_div(length, dilation * kChainTokens);
  }
  HOTOPS_HOST_DEVICE int64_t chains() const { return batch * dilation * chains_per_residue(); }
};

struct MixGradients {
  ConstBuffer grad_output;  // [batch, length, branches, width]
  float* grad_gates;
  Buffer grad_value;
  // These are needed only with taps.
  Buffer scratch;  // as grad_output
  int partial_count;
  float* partial_grad_taps;  // [partial_count] times the taps' shape, for the caller to sum
};

void mix_forward_cuda(const Mix& mix, Buffer output, Stream stream);

void mix_backward_cuda(const Mix& mix, const MixGradients& gradients, Stream stream);

}  // namespace hotops::ngram
