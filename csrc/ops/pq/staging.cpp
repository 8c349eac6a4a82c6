// Fills a buffer that is larger than the caches, usually a pinned one that only the GPU will read.
// Non-temporal stores save memory bandwidth, because they don't first read the cache lines that
// they overwrite.
#include "ops/pq/staging.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace hotops::ops {
namespace {

// Below this, the partly written cache lines and the fence cost more than such stores save.
constexpr int64_t kLeastNonTemporalBytes = 1 << 10;
// Below this, sharing out the work costs more than it saves.
constexpr int64_t kLeastParallelBytes = 256 << 10;

void copy_non_temporal(char* target, const char* source, int64_t bytes) {
  int64_t done = 0;
#ifdef __x86_64__
  constexpr int64_t kVector = sizeof(__m128i);
  constexpr int64_t kLine = 64;
  // Only whole cache lines, as it is slow to mix both kinds of store in one.
  done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(target) % kLine);
  std::memcpy(target, source, done);
  for (; done + kLine <= bytes; done += kLine) {
    __builtin_prefetch(source + done + 2048, 0, 2);
    for (int64_t i = done; i < done + kLine; i += kVector) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

// Fills the bytes from `begin` to `end` of `buffer`.
void stage_range(char* buffer, std::span<const StagedPiece> pieces, int64_t begin, int64_t end) {
  auto piece = std::partition_point(pieces.begin(), pieces.end(), [&](const StagedPiece& each) {
    return each.offset + each.bytes <= begin;
  });
  for (; begin < end; ++piece) {
    const int64_t bytes = std::min(end, piece->offset + piece->bytes) - begin;
    const char* source = piece->source + (begin - piece->offset);
    if (bytes < kLeastNonTemporalBytes) {
      std::memcpy(buffer + begin, source, bytes);
    } else {
      copy_non_temporal(buffer + begin, source, bytes);
    }
    begin += bytes;
  }
}

void stage(const at::Tensor& target, const at::Tensor& source) {
  if (target.dtype() != source.dtype() || target.sizes() != source.sizes() ||
      !target.is_contiguous() || !source.is_contiguous()) {
    target.copy_(source);
    return;
  }
  const auto* bytes = static_cast<const char*>(source.const_data_ptr());
  stage_pieces(target, std::array{StagedPiece{bytes, 0, static_cast<int64_t>(source.nbytes())}});
}

}  // namespace

void stage_pieces(const at::Tensor& target, std::span<const StagedPiece> pieces) {
  if (pieces.empty()) return;
  char* buffer = static_cast<char*>(target.mutable_data_ptr());
  const int64_t begin = pieces.front().offset;
  const int64_t end = pieces.back().offset + pieces.back().bytes;
  if (end - begin < kLeastParallelBytes) {
    stage_range(buffer, pieces, begin, end);
    return;
  }
  const at::Tensor range =
      at::from_blob(buffer + begin, {end - begin}, at::TensorOptions(at::kByte));
  // The iterator runs on torch's threads, which are already awake.
  at::TensorIteratorConfig()
      .resize_outputs(false)
      .add_output(range)
      .add_const_input(range)
      .build()
      .for_each([&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
        stage_range(buffer, pieces, data[0] - buffer, data[0] - buffer + count);
      });
}

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.def("_pq_stage(Tensor(a!) target, Tensor source) -> ()");
  library.impl("_pq_stage", c10::DispatchKey::CPU, stage);
}

}  // namespace hotops::ops
