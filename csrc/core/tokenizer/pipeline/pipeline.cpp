#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer {

CachePlan::CachePlan(const Pipeline& pipeline) : end_on_miss(pipeline.pre_tokenizers.size()) {
  const std::vector<PreTokenizer>& steps = pipeline.pre_tokenizers;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].depends_on_text_start && (i > 0 || !pipeline.normalizers.empty()))
      origins_until = i;
  }
  const bool ends_with_byte_level = !steps.empty() && steps.back().is_byte_level;
  if (ends_with_byte_level) raw_model = pipeline.model->for_raw_bytes();
  if (!steps.empty() && !steps.back().space_marker.empty()) {
    raw_model = pipeline.model->for_raw_spaces(steps.back().space_marker);
  }

  const auto lead = std::find_if(steps.begin() + origins_until.value_or(0), steps.end(),
                                 [](const PreTokenizer& step) { return step.splitter != nullptr; });
  if (lead == steps.end()) {
    steps_before = first_on_miss =
        steps.size() - (ends_with_byte_level && steps.size() > 1 ? 1 : 0);
  } else {
    steps_before = lead - steps.begin();
    first_on_miss = steps_before + (lead->only_splits ? 1 : 0);
    splitter = lead->splitter;
  }
  if (raw_model) {
    --end_on_miss;
    steps_before = std::min(steps_before, end_on_miss);
    first_on_miss = std::min(first_on_miss, end_on_miss);
  }
  if (first_on_miss < end_on_miss) return;
  safe_splitters = (raw_model ? raw_model : pipeline.model)->safe_splitters();
}

size_t CachePlan::next_boundary(std::string_view text, size_t from) const {
  if (splitter) return splitter->next_boundary(text, from);
  return safe_splitters.empty() ? text.size() : safe_splitters.back()->next_boundary(text, from);
}

Piece normalize(std::span<const Normalizer> normalizers, Piece piece,
                std::array<PieceStorage, 2>& storage) {
  size_t unused = 0;
  for (const Normalizer& normalizer : normalizers) {
    if (piece.text.empty()) break;
    Rewriter rewriter(piece, storage[unused]);
    normalizer(rewriter);
    const Piece result = rewriter.finish();
    if (result.text.data() != piece.text.data()) unused ^= 1;
    piece = result;
  }
  return piece;
}

void pre_tokenize(std::span<const PreTokenizer> steps, size_t first, const Piece& piece,
                  std::span<StepScratch> scratch, NextStage on_piece) {
  if (first == steps.size()) return on_piece(piece);
  steps[first].run(piece, scratch[first], [&](const Piece& part) {
    pre_tokenize(steps, first + 1, part, scratch, on_piece);
  });
}

}  // namespace hotops::tokenizer
