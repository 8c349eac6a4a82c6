// The last steps: they gather the texts that the CPU must encode, and write each text's row of ids
// as PostProcessor does.
#pragma once

#include "core/tokenizer/gpu/steps/batch.h"
#include "core/tokenizer/vocabulary/vocabulary.h"

namespace hotops::tokenizer::gpu {

// One item for each text that is left to the CPU, and one for the end. `cpu_texts` is sorted by
// now.
struct MeasureCpuTexts {
  Batch batch;
  int64_t count;
  int64_t* lengths;

  HOTOPS_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t* offsets = batch.offsets + (item < count ? batch.cpu_texts[item] : 0);
    lengths[item] = item < count ? offsets[1] - offsets[0] : 0;
  }
};

// One item for each byte of those texts.
struct GatherCpuTexts {
  Batch batch;
  int64_t count;
  const int64_t* offsets;
  char* bytes;

  HOTOPS_HOST_DEVICE void operator()(int64_t at) const {
    const int64_t item = count_below(offsets, count, at + 1) - 1;
    bytes[at] = batch.bytes[batch.start_of(batch.cpu_texts[item]) + at - offsets[item]];
  }
};

struct IdRun {
  const uint32_t* ids;
  int64_t count;
};

// Runs of ids, end to end.
struct IdRuns {
  const uint32_t* ids = nullptr;
  const int64_t* offsets = nullptr;
  int64_t count = 0;

  HOTOPS_HOST_DEVICE IdRun operator[](int64_t index) const {
    return {ids + offsets[index], offsets[index + 1] - offsets[index]};
  }
};

struct RowLayout {
  Batch batch;
  IdRuns from_gpu;  // A run for each text.
  IdRuns from_cpu;  // A run for each of batch.cpu_texts.

  const TokenId* slots;  // The template. kNoToken stands for the text.
  int64_t special_slots;
  int64_t text_slots;

  int64_t room = INT64_MAX;  // The most ids that a text keeps.
  bool drops_left = false;
  bool refuses_longer = false;

  int64_t min_width = 0;
  TokenId pad_id = 0;
  bool pads_left = false;

  HOTOPS_HOST_DEVICE IdRun all_ids(int64_t text) const {
    if (batch.needs_cpu[text] == 0) return from_gpu[text];
    return from_cpu[count_below(batch.cpu_texts, from_cpu.count, text)];
  }

  HOTOPS_HOST_DEVICE IdRun truncated(IdRun run) const {
    if (run.count <= room) return run;
    return {run.ids + (drops_left ? run.count - room : 0), room};
  }

  HOTOPS_HOST_DEVICE int64_t unpadded_width(IdRun kept) const {
    return special_slots + text_slots * kept.count;
  }
};

// One item for each text, and one for the end.
struct MeasureRows {
  RowLayout layout;
  bool reports_longest;
  int64_t* widths;

  HOTOPS_HOST_DEVICE void operator()(int64_t text) const {
    if (text == layout.batch.texts) {
      widths[text] = 0;
      return;
    }
    const IdRun run = layout.all_ids(text);
    BatchReport* report = layout.batch.report;
    if (layout.refuses_longer && run.count > layout.room) atomic_min(&report->first_bad_text, text);
    const int64_t width = layout.unpadded_width(layout.truncated(run));
    if (reports_longest) atomic_max(&report->longest_row, width);
    widths[text] = std::max(width, layout.min_width);
  }
};

// One item for each id of the result.
struct WriteRows {
  RowLayout layout;
  const int64_t* row_offsets;
  void* ids;
  int id_bytes;

  HOTOPS_HOST_DEVICE void operator()(int64_t at) const {
    const int64_t text = count_below(row_offsets, layout.batch.texts, at + 1) - 1;
    const uint32_t id = id_at(text, at - row_offsets[text]);
    if (id_bytes == 4) static_cast<uint32_t*>(ids)[at] = id;
    if (id_bytes == 2) static_cast<uint16_t*>(ids)[at] = id;
    if (id_bytes == 1) static_cast<uint8_t*>(ids)[at] = id;
  }

  HOTOPS_HOST_DEVICE uint32_t id_at(int64_t text, int64_t column) const {
    const IdRun kept = layout.truncated(layout.all_ids(text));
    const int64_t width = layout.unpadded_width(kept);
    if (layout.pads_left && layout.min_width > width) column -= layout.min_width - width;
    if (column < 0 || column >= width) return layout.pad_id;
    for (const TokenId* slot = layout.slots;; ++slot) {
      const int64_t count = *slot == kNoToken ? kept.count : 1;
      if (column < count) return *slot == kNoToken ? kept.ids[column] : *slot;
      column -= count;
    }
  }
};

}  // namespace hotops::tokenizer::gpu
