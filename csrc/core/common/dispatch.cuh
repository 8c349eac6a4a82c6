// From run-time element types to template arguments.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <type_traits>

#include "core/common/buffer.h"

namespace hotops {

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, __half> ? DType::kFloat16
                                                              : DType::kBFloat16;

// Calls body.operator()<T>().
template <class Body>
void dispatch(DType type, const Body& body) {
  switch (type) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat16:
      return body.template operator()<__half>();
    case DType::kBFloat16:
      return body.template operator()<__nv_bfloat16>();
  }
}

// On the device: calls body(pointer), with the buffer's pointer to Wide or, if Wide is float, to
// whichever type it has.
template <class Wide, class AnyBuffer, class Body>
__device__ __forceinline__ void with_typed_pointer(AnyBuffer buffer, const Body& body) {
  const auto call = [&]<class T>() {
    body(static_cast<std::conditional_t<std::is_same_v<AnyBuffer, Buffer>, T, const T>*>(
        buffer.data));
  };
  if constexpr (std::is_same_v<Wide, float>) {
    if (buffer.type == DType::kBFloat16) return call.template operator()<__nv_bfloat16>();
    if (buffer.type == DType::kFloat16) return call.template operator()<__half>();
  }
  call.template operator()<Wide>();
}

enum class Conversion { kWiden, kWidenOrNarrow };

// Calls body.operator()<In, Out>() for equal types, or float32 and a 16-bit type.
template <Conversion kAllowed, class Body>
void dispatch(DType input, DType output, const Body& body) {
  dispatch(input == DType::kFloat32 ? output : input, [&]<class T>() {
    if (input == output) return body.template operator()<T, T>();
    if (output == DType::kFloat32) return body.template operator()<T, float>();
    if constexpr (kAllowed == Conversion::kWidenOrNarrow) {
      if (input == DType::kFloat32) return body.template operator()<float, T>();
    }
    throw std::invalid_argument("no kernel has this pair of input and output types");
  });
}

}  // namespace hotops
