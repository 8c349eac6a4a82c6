// The element types of a dense optimizer, which takes float64 too.
#pragma once

#include <cstdint>
#include <type_traits>

namespace hotops::optim {

enum class Precision : uint8_t { kFloat64, kFloat32, kFloat16, kBFloat16 };

// The type in which values of type T are computed on.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body.operator()<kPrecision, T>(). Each device has its own names for the 16-bit types.
template <class Half, class BFloat16, class Body>
void dispatch_precision(Precision precision, const Body& body) {
  switch (precision) {
    case Precision::kFloat64:
      return body.template operator()<Precision::kFloat64, double>();
    case Precision::kFloat32:
      return body.template operator()<Precision::kFloat32, float>();
    case Precision::kFloat16:
      return body.template operator()<Precision::kFloat16, Half>();
    case Precision::kBFloat16:
      return body.template operator()<Precision::kBFloat16, BFloat16>();
  }
}

}  // namespace hotops::optim
