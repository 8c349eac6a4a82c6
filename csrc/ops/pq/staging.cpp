// Fills a pinned buffer that only the GPU will read. Non-temporal stores save memory bandwidth,
// because they don't first read the cache lines that they overwrite.
#include <ATen/TensorIterator.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace hotops::ops {
namespace {

void copy_non_temporal(char* target, const char* source, int64_t bytes) {
  int64_t done = 0;
#ifdef __x86_64__
  constexpr int64_t kVector = sizeof(__m128i);
  done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(target) % kVector);
  std::memcpy(target, source, done);
  for (; done + kVector <= bytes; done += kVector) {
    if (done % 64 < kVector) __builtin_prefetch(source + done + 2048, 0, 2);
    _mm_stream_si128(reinterpret_cast<__m128i*>(target + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

void stage(const at::Tensor& target, const at::Tensor& source) {
  if (target.dtype() != source.dtype() || target.sizes() != source.sizes() ||
      !target.is_contiguous() || !source.is_contiguous()) {
    target.copy_(source);
    return;
  }
  const at::Tensor flat_target = target.view(-1);
  const at::Tensor flat_source = source.view(-1);
  const int64_t item_bytes = target.element_size();
  // The iterator runs on torch's threads, which are already awake.
  at::TensorIteratorConfig()
      .resize_outputs(false)
      .add_output(flat_target)
      .add_const_input(flat_source)
      .build()
      .for_each([&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
        copy_non_temporal(data[0], data[1], count * item_bytes);
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.def("_pq_stage(Tensor(a!) target, Tensor source) -> ()");
  library.impl("_pq_stage", c10::DispatchKey::CPU, stage);
}

}  // namespace hotops::ops
