// One call on a GPU: split the whole batch, encode its words a slab at a time, and write the rows.
#include "core/tokenizer/gpu/engine.h"

#include "core/common/object_pool.h"
#include "core/tokenizer/gpu/row_writer.h"
#include "core/tokenizer/text/packed_text.h"

namespace hotops::tokenizer::gpu {
namespace {

[[noreturn]] void refuse_offsets(Device& device, const Input& input) {
  check_offsets(device.download(input.offsets.data(), input.offsets.size()), input.bytes.size());
  throw std::runtime_error("the offsets changed while their texts were being encoded");
}

}  // namespace

struct Engine::Resident {
  Resident(Device& device, const Pipeline& pipeline, const CachePlan& plan)
      : tables(device, pipeline, plan) {}

  const Tables tables;
  // No queued work uses an encoder that is in here, so the next call may be on any stream.
  ObjectPool<SlabEncoder> encoders;
  std::atomic<size_t> texts = 0;
  std::atomic<size_t> cpu_texts = 0;
};

Engine::Resident& Engine::resident_on(Device& device) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = residents_.find(device.index()); found != residents_.end()) {
    return *found->second;
  }
  auto resident = std::make_shared<Resident>(device, pipeline_, plan_);
  return *(residents_[device.index()] = std::move(resident));
}

void Engine::encode(Device& device, const Tokenizer& cpu, const Input& input, const Output& output,
                    const EncodeOptions& options) {
  Resident& resident = resident_on(device);
  if (input.offsets.empty()) refuse_offsets(device, input);
  const int64_t texts = std::ssize(input.offsets) - 1;
  const int64_t first = device.read(input.offsets.data());
  const int64_t last = device.read(input.offsets.data() + texts);
  if (first < 0 || first > last || last > std::ssize(input.bytes)) refuse_offsets(device, input);

  const BatchReport blank;
  const auto report = device.upload(&blank, 1);
  const auto needs_cpu = device.zeros<uint32_t>(texts);
  const auto cpu_texts = device.allocate<int64_t>(texts);
  const Batch batch{input.bytes.data() + first,
                    last - first,
                    input.offsets.data(),
                    first,
                    texts,
                    report.get(),
                    needs_cpu.get(),
                    cpu_texts.get()};
  const RowWriter rows(device, cpu, batch, options);
  BatchSplitter splitter(device, resident.tables, batch);
  const BatchReport checks = device.read(batch.report);
  if (checks.bad_offsets != 0) refuse_offsets(device, input);
  if (checks.first_bad_text != kNoText) rows.refuse(static_cast<int64_t>(checks.first_bad_text));

  std::unique_ptr<SlabEncoder> encoder(resident.encoders.take());
  PlainIds plain;
  try {
    splitter.split(options.split_special_tokens);
    if (!encoder) encoder = std::make_unique<SlabEncoder>(device, resident.tables, cache_bytes_);
    plain = encoder->encode(device, batch, splitter, input.slab_bytes);
  } catch (...) {
    // The cache may hold claims, so it is dropped. Its memory may belong to another stream, which
    // could reuse it at once.
    device.wait();
    throw;
  }
  const auto left = static_cast<int64_t>(device.read(batch.report).cpu_texts);
  resident.encoders.put(encoder.release());
  resident.texts += texts;
  resident.cpu_texts += left;
  rows.write(plain, left, pipeline_.post_processor, input.threads, output);
}

Stats Engine::stats(int device) {
  const std::scoped_lock lock(mutex_);
  const auto found = residents_.find(device);
  if (found == residents_.end()) return {};
  Resident& resident = *found->second;
  Stats stats{{}, resident.texts, resident.cpu_texts};
  resident.encoders.for_each([&](const SlabEncoder& encoder) { encoder.add_to(stats.cache); });
  return stats;
}

void Engine::drop_caches() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [device, resident] : residents_) resident->encoders.clear();
}

}  // namespace hotops::tokenizer::gpu
