#include "ops/tokenizer/on_gpu.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/common/parallel_for.h"
#include "core/tokenizer/text/packed_text.h"
#include "ops/common/core_errors.h"
#include "ops/common/device.h"

namespace hotops::ops {
namespace {

[[maybe_unused]] std::shared_ptr<void> allocate_on_current_stream(size_t bytes) {
  const auto memory = std::make_shared<c10::DataPtr>(c10::GetAllocator(at::kCUDA)->allocate(bytes));
  return {memory, memory->get()};
}

// Each thread fills a pinned buffer while the GPU is copying its earlier ones. torch's allocator
// hands a buffer out again once its copy is done.
void upload_parts(const tokenizer::TextPacker& packer, const at::Tensor& text, int threads) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(text.device());
  parallel_for(packer.parts(), 1, threads, [&](int64_t part, int64_t /*end*/) {
    const c10::StreamGuard on_stream(stream);
    const c10::InferenceMode writes_any_tensor;
    const int64_t begin = packer.start_of(part);
    const int64_t size = packer.start_of(part + 1) - begin;
    const at::Tensor pinned = at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(true));
    packer.write(part, static_cast<char*>(pinned.mutable_data_ptr()));
    text.narrow(0, begin, size).copy_(pinned, /*non_blocking=*/true);
  });
}

}  // namespace

PackedTensors tokenize_on_gpu(const tokenizer::Tokenizer& engine, const at::Tensor& text,
                              const at::Tensor& offsets, const tokenizer::EncodeOptions& options,
                              int threads, const IdFormat& format) {
  const at::Tensor bytes = text.contiguous();
  const at::Tensor edges = offsets.contiguous();
  const at::Tensor id_offsets = at::empty({edges.numel()}, edges.options());
  at::Tensor ids;
  const auto allocate_ids = [&](int64_t count) {
    ids = at::empty({count}, bytes.options().dtype(format.dtype));
    return ids.mutable_data_ptr();
  };
  const tokenizer::gpu::Input input{
      {static_cast<const char*>(bytes.const_data_ptr()), static_cast<size_t>(bytes.numel())},
      {edges.const_data_ptr<int64_t>(), static_cast<size_t>(edges.numel())},
      threads};
  const tokenizer::gpu::Output output{id_offsets.mutable_data_ptr<int64_t>(), allocate_ids,
                                      static_cast<int>(c10::elementSize(format.dtype)),
                                      format.end_id};
  on_gpu(text, [&](auto stream) {
    const auto device =
        tokenizer::gpu::cuda_device(text.get_device(), stream, allocate_on_current_stream);
    with_python_errors([&] { engine.encode_on_gpu(*device, input, output, options); });
  });
  return {ids, id_offsets};
}

PackedTensors upload_and_tokenize(const tokenizer::Tokenizer& engine,
                                  std::span<const tokenizer::Text> texts, at::Device device,
                                  const tokenizer::EncodeOptions& options, int threads) {
  TORCH_CHECK_VALUE(device.is_cuda(), "expected a CUDA device, but got ", device);
  threads = usable_threads(threads);
  const tokenizer::TextPacker packer(texts, threads);
  const std::vector<int64_t>& edges = packer.offsets();
  // This copy waits for earlier work, behind which all of the text would pile up in pinned memory.
  const at::Tensor offsets =
      at::from_blob(const_cast<int64_t*>(edges.data()), {std::ssize(edges)}, at::kLong).to(device);
  const at::Tensor text = at::empty({edges.back()}, offsets.options().dtype(at::kByte));
  with_python_errors([&] { upload_parts(packer, text, threads); });
  return tokenize_on_gpu(engine, text, offsets, options, threads);
}

}  // namespace hotops::ops
