// Pointers that carry their element type, so that launchers need no templates in their headers.
#pragma once

#include <cstdint>
#include <functional>

namespace hotops {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

// Launchers take contiguous buffers that start at a multiple of this many bytes.
inline constexpr int kBufferAlignment = 16;

// Row kernels index columns with 32 bits. The number of rows has no such limit.
inline constexpr int64_t kMaxRowWidth = int64_t{1} << 30;

struct ConstBuffer {
  const void* data = nullptr;
  DType type = DType::kFloat32;
};

struct Buffer {
  void* data = nullptr;
  DType type = DType::kFloat32;
};

// A matrix of dense rows that start `stride` values apart. Void is void or const void.
template <class Void>
struct StridedRows {
  Void* data = nullptr;
  int64_t stride = 0;
};

// Returns device memory for that many floats, valid for the work queued by the current call.
using AllocateFloats = std::function<float*(int64_t)>;

}  // namespace hotops
