#include "core/tokenizer/gpu/row_writer.h"

#include "core/tokenizer/text/packed_text.h"

namespace hotops::tokenizer::gpu {

void RowWriter::check_on_cpu(int64_t text) const {
  const std::vector<int64_t> ends = device_.download(batch_.offsets + text, 2);
  const std::vector<char> bytes =
      device_.download(batch_.bytes + (ends[0] - batch_.origin), ends[1] - ends[0]);
  naming_the_text(text,
                  [&] { cpu_.encode(std::string_view(bytes.data(), bytes.size()), options_); });
}

void RowWriter::refuse(int64_t text) const {
  check_on_cpu(text);
  throw std::runtime_error("text " + std::to_string(text) + " changed while it was being encoded");
}

PlainIds RowWriter::encode_on_cpu(int64_t count, int threads) const {
  std::vector<int64_t> texts = device_.download(batch_.cpu_texts, count);
  std::ranges::sort(texts);
  device_.copy(batch_.cpu_texts, texts.data(), count);

  const auto offsets = device_.allocate<int64_t>(count + 1);
  device_.run({MeasureCpuTexts{batch_, count, offsets.get()}}, count + 1);
  device_.exclusive_sum(offsets.get(), count + 1);
  const std::vector<int64_t> ends = device_.download(offsets.get(), count + 1);
  const auto gathered = device_.allocate<char>(ends.back());
  device_.run({GatherCpuTexts{batch_, count, offsets.get(), gathered.get()}}, ends.back());
  const std::vector<char> bytes = device_.download(gathered.get(), ends.back());

  PackedIds packed;
  try {
    packed = cpu_.encode_packed(slice_texts({bytes.data(), bytes.size()}, ends), threads,
                                {false, options_.split_special_tokens, false});
  } catch (const std::invalid_argument&) {
    for (const int64_t text : texts)
      check_on_cpu(text);  // For the text's index in the whole batch.
    throw;
  }
  device_.copy(offsets.get(), packed.offsets.data(), count + 1);
  return {device_.upload(reinterpret_cast<const uint32_t*>(packed.ids.data()), packed.ids.size()),
          offsets};
}

void RowWriter::write(const PlainIds& from_gpu, int64_t cpu_texts,
                      const PostProcessor& post_processor, int threads,
                      const Output& output) const {
  const PlainIds from_cpu = cpu_texts > 0 ? encode_on_cpu(cpu_texts, threads) : PlainIds{};
  std::vector<TokenId> slots;
  for (const Slot& slot : post_processor.templates[options_.add_special_tokens ? 1 : 0]) {
    slots.push_back(slot.id);
  }
  const int64_t text_slots = std::ranges::count(slots, kNoToken);
  if (output.end_id) slots.push_back(*output.end_id);
  const auto slots_on_gpu = device_.upload(slots.data(), slots.size());
  RowLayout layout{.batch = batch_,
                   .from_gpu = {from_gpu.ids.get(), from_gpu.offsets.get(), batch_.texts},
                   .from_cpu = {from_cpu.ids.get(), from_cpu.offsets.get(), cpu_texts},
                   .slots = slots_on_gpu.get(),
                   .special_slots = std::ssize(slots) - text_slots,
                   .text_slots = text_slots};

  if (const auto& truncation = post_processor.truncation; truncation && options_.file_lengths) {
    const size_t room = truncation->room(options_.add_special_tokens ? post_processor.reserved : 0);
    layout.room = static_cast<int64_t>(std::min<size_t>(room, INT64_MAX));
    layout.drops_left = truncation->drops_left;
    layout.refuses_longer = text_slots > 0 && truncation->refuses(room);
  }
  const Padding* padding =
      options_.file_lengths && post_processor.padding ? &*post_processor.padding : nullptr;
  if (padding != nullptr || layout.refuses_longer) {
    device_.run({MeasureRows{layout, true, output.offsets}}, batch_.texts);
    const BatchReport report = device_.read(batch_.report);
    if (report.first_bad_text != kNoText) refuse(static_cast<int64_t>(report.first_bad_text));
    if (padding != nullptr) {
      layout.min_width = static_cast<int64_t>(padding->width(report.longest_row));
      layout.pad_id = padding->id;
      layout.pads_left = padding->on_left;
    }
  }
  device_.run({MeasureRows{layout, false, output.offsets}}, batch_.texts + 1);
  device_.exclusive_sum(output.offsets, batch_.texts + 1);
  const int64_t total = device_.read(output.offsets + batch_.texts);
  device_.run({WriteRows{layout, output.offsets, output.allocate_ids(total), output.id_bytes}},
              total);
}

}  // namespace hotops::tokenizer::gpu
