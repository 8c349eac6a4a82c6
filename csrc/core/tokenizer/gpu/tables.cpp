#include "core/tokenizer/gpu/tables.h"

#include "core/tokenizer/loader/gpu_support.h"
#include "core/tokenizer/models/merger.h"
#include "core/tokenizer/unicode/normalization.h"

namespace hotops::tokenizer::gpu {
namespace {

void add_nfc_traits(const Pipeline& pipeline, Format format, std::vector<CharacterTraits>& traits) {
  std::array<PieceStorage, 2> storage;
  for (char32_t code = 0; code < kCodePoints; ++code) {
    const Decomposition decomposition(code, false, format);
    const std::u32string_view parts = decomposition.codes();
    traits[code].combining_class = combining_class(code, format);
    if (composes_backward(parts[0], format))
      traits[code].flags |= CharacterTraits::kComposesBackward;
    if (parts[0] == code) continue;
    const std::string alone = to_utf8({&code, 1});
    if (normalize(pipeline.normalizers, {alone}, storage).text != alone) {
      traits[code].flags |= CharacterTraits::kChanges;
    } else {
      traits[code].flags |= CharacterTraits::kComposesForward;
      traits[parts[0]].flags |= CharacterTraits::kComposesForward;
    }
  }
}

void add_word_traits(Format format, std::vector<CharacterTraits>& traits) {
  for (char32_t code = 0; code < kCodePoints; ++code) {
    if (is_word_character(code, format)) traits[code].flags |= CharacterTraits::kInWords;
  }
}

bool has_single_word(const AddedTokens& added) {
  return std::ranges::any_of(added.tokens(), &AddedToken::single_word);
}

}  // namespace

template <class Items>
auto* Tables::keep(Device& device, const Items& items) {
  const auto array = device.upload(items.data(), items.size());
  memory_.push_back(array);
  return array.get();
}

Tables::Tables(Device& device, const Pipeline& pipeline, const CachePlan& plan)
    : format(pipeline.detokenizer.format), has_nfc(!pipeline.normalizers.empty()) {
  check_gpu_support(pipeline, plan);
  rule = *plan.splitter->word_rule();
  classes = CharClasses(keep(device, CharClasses().table()));

  const bool needs_words =
      has_single_word(pipeline.raw_tokens) || has_single_word(pipeline.normalized_tokens);
  if (has_nfc || needs_words) {
    std::vector<CharacterTraits> all(kCodePoints);
    if (has_nfc) add_nfc_traits(pipeline, format, all);
    if (needs_words) add_word_traits(format, all);
    traits = keep(device, all);
  }
  tokens = {upload_tokens(device, pipeline.raw_tokens),
            upload_tokens(device, pipeline.normalized_tokens)};

  const ByteBpeParts model = *plan.raw_model->byte_bpe_parts();
  whole_words = upload_words(device, model.whole_words);
  MergeRanks::View ranks = model.merger.ranks().view();
  ranks.slots = keep(device, std::span(ranks.slots, ranks.slot_count));
  ranks.salts = keep(device, std::span(ranks.salts, ranks.bucket_count));
  merges = {keep(device, model.byte_ids), ranks, keep(device, model.merger.merged_by_rank())};
  device.wait();
}

TokenSet Tables::upload_tokens(Device& device, const AddedTokens& added) {
  if (added.empty()) return {};
  std::vector<TokenOptions> options;
  int64_t longest = 0;
  for (const AddedToken& token : added.tokens()) {
    options.push_back({token.id, token.special, token.single_word, token.lstrip, token.rstrip});
    longest = std::max<int64_t>(longest, std::ssize(token.content));
  }
  return {keep(device, added.contents().nodes()), keep(device, options), longest};
}

WordTable Tables::upload_words(Device& device, const Vocabulary& words) {
  // Sparse, because a warp waits for its thread with the most probes.
  std::vector<Atomic64> slots(std::bit_ceil(4 * static_cast<size_t>(words.size()) + 1));
  std::vector<uint32_t> cells;
  WordTable table{.slot_count = static_cast<uint32_t>(slots.size())};
  words.for_each([&](std::string_view bytes, TokenId id) {
    if (std::ssize(bytes) > kMaxWordBytes) return;
    const WordKey word{bytes.data(), static_cast<uint32_t>(bytes.size())};
    const std::array<uint32_t, 2> list{1, static_cast<uint32_t>(id)};
    const size_t place = cells.size();
    cells.resize(place + word.list_offset() + list.size());
    word.write_entry(list.data(), &cells[place]);
    const uint64_t hash = word.hash();
    uint32_t probe = 0;
    while (slots[table.index_of(hash, probe)] != 0) ++probe;
    slots[table.index_of(hash, probe)] = WordTable::slot_for(hash, place);
  });
  table.slots = keep(device, slots);
  table.cells = keep(device, cells);
  table.cell_count = cells.size();
  return table;
}

}  // namespace hotops::tokenizer::gpu
