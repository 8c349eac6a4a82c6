#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kSquaredRelu };

void activation_forward_cuda(ConstBuffer input, Buffer output, int64_t count, Activation activation,
                             Stream stream);

void activation_backward_cuda(ConstBuffer grad_output, ConstBuffer input, Buffer grad_input,
                              int64_t count, Activation activation, Stream stream);

}  // namespace hotops::nn
