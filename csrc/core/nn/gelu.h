#pragma once

#include "core/common/buffer.h"
#include "core/common/portability.h"

namespace hotops::nn {

enum class GeluForm : uint8_t { kExact, kTanh };

void gelu_forward_cuda(ConstBuffer input, Buffer output, int64_t count, GeluForm form,
                       Stream stream);

void gelu_backward_cuda(ConstBuffer grad_output, ConstBuffer input, Buffer grad_input,
                        int64_t count, GeluForm form, Stream stream);

}  // namespace hotops::nn
