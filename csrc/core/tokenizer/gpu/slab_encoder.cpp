#include "core/tokenizer/gpu/slab_encoder.h"

namespace hotops::tokenizer::gpu {
namespace {

// A quarter of the memory goes to slots, which suits entries of the usual size at half load.
constexpr size_t kCacheBytesPerSlot = 32;
constexpr size_t kMaxCacheBytes = size_t{WordResult::kValues} * sizeof(uint32_t);

}  // namespace

SlabEncoder::SlabEncoder(Device& device, const Tables& tables, size_t cache_bytes)
    : tables_(tables) {
  cache_bytes = std::min(cache_bytes, kMaxCacheBytes);
  const auto slots = static_cast<uint32_t>(std::bit_floor(cache_bytes / kCacheBytesPerSlot));
  if (slots == 0) return;
  const auto cells =
      static_cast<uint32_t>((cache_bytes - slots * sizeof(Atomic64)) / sizeof(uint32_t));
  slots_ = device.zeros<Atomic64>(slots);
  cells_ = device.allocate<uint32_t>(cells);
  cache_ = {slots_.get(), slots, cells_.get(), cells};
}

PlainIds SlabEncoder::encode(Device& device, const Batch& batch, const BatchSplitter& splitter,
                             int64_t slab_bytes) {
  const int64_t slabs = ceil_div(splitter.blocks(), ceil_div(slab_bytes, kMaskBits));
  const int64_t slab_blocks = ceil_div(splitter.blocks(), slabs);
  const auto words_before = device.allocate<uint32_t>(slab_blocks + 1);
  const auto report = device.allocate<SlabReport>(1);
  const auto offsets = device.allocate<int64_t>(batch.texts + 1);
  std::vector<SlabIds> parts;
  int64_t total = 0;
  for (int64_t first = 0; first < splitter.blocks(); first += slab_blocks) {
    const int64_t blocks = std::min(slab_blocks, splitter.blocks() - first);
    const Slab slab{batch, first, blocks, splitter.starts(), words_before.get(), report.get()};
    parts.push_back(encode_slab(device, slab, splitter, total, offsets.get()));
    total += parts.back().count;
  }
  if (parts.size() == 1) return {parts[0].ids, offsets};

  const auto ids = device.allocate<uint32_t>(total);
  uint32_t* out = ids.get();
  for (const SlabIds& part : parts) {
    device.copy(out, part.ids.get(), part.count);
    out += part.count;
  }
  return {ids, offsets};
}

SlabEncoder::SlabIds SlabEncoder::encode_slab(Device& device, const Slab& slab,
                                              const BatchSplitter& splitter, int64_t earlier_ids,
                                              int64_t* id_offsets) {
  if (use_.cells > cache_.cell_count || use_.entries > cache_.slot_count / 2) {
    device.zero_bytes(cache_.slots, cache_.slot_count * sizeof(Atomic64));
    use_ = {};
  }
  device.run({CountWords{slab}}, slab.blocks + 1);
  device.exclusive_sum(slab.words_before, slab.blocks + 1);
  device.run({StartReport{slab, use_}}, 1);
  const SlabReport start = device.read(slab.report);
  const auto count = static_cast<uint32_t>(start.words);

  // Once the words are merged, their starts make way for the counts of their ids.
  const auto starts = device.allocate<uint32_t>(count + 1);
  const auto merged = device.allocate<uint32_t>(slab.end() - slab.begin() + kMaxWordBytes + count);
  const auto results = device.allocate<WordResult>(count);
  device.run({ListWords{slab, starts.get()}}, slab.blocks + 1);
  const SlabWords words{slab.batch.bytes + slab.begin(), starts.get(), count, merged.get()};
  find_results(device, slab, splitter, words, results.get());

  const SlabResults found{results.get(), count, cache_.cells, merged.get(), starts.get()};
  device.run({CountIds{found}}, count + 1);
  device.exclusive_sum(found.ids_before, count + 1);
  device.run({WriteIdOffsets{slab, found.ids_before, earlier_ids, id_offsets}},
             start.end_text - start.first_text + 1);
  const SlabReport end = device.read(slab.report);
  use_ = end.cache;
  const auto ids = device.allocate<uint32_t>(end.ids);
  device.run({WriteIds{found, ids.get()}}, count);
  return {ids, end.ids};
}

void SlabEncoder::find_results(Device& device, const Slab& slab, const BatchSplitter& splitter,
                               const SlabWords& words, WordResult* results) {
  std::array<DeviceArray<Miss>, kMergeGroups> lists;
  std::array<Miss*, kMergeGroups> misses{};
  for (int group = 0; group < kMergeGroups; ++group) {
    const int64_t shortest = group == 0 ? 1 : merge_shape(group - 1).max_bytes + 1;
    const int64_t most = (slab.end() - slab.begin()) / shortest + 1;
    lists[group] = device.allocate<Miss>(std::min<int64_t>(most, words.count));
    misses[group] = lists[group].get();
  }
  device.run({LookUpWords{slab, words, splitter.taken(), tables_.tokens, splitter.token_starts(),
                          tables_.whole_words, cache_, misses, results}},
             words.count);
  const SlabReport report = device.read(slab.report);
  words_ += words.count;
  for (int group = 0; group < kMergeGroups; ++group) {
    device.run({MergeWords{tables_.merges, merge_shape(group), words, misses[group], cache_,
                           &slab.report->cache}},
               static_cast<int64_t>(report.misses[group]));
    misses_ += report.misses[group];
  }
}

void SlabEncoder::add_to(CacheStats& stats) const {
  stats.words += words_;
  stats.misses += misses_;
  stats.entries += use_.entries;
  stats.bytes += cache_.slot_count * sizeof(Atomic64) + cache_.cell_count * sizeof(uint32_t);
  ++stats.scratches;
}

}  // namespace hotops::tokenizer::gpu
