#pragma once

#include <memory>
#include <optional>
#include <span>

#include "core/tokenizer/decoders/detokenizer.h"
#include "core/tokenizer/models/model.h"
#include "core/tokenizer/normalizers/normalizer.h"
#include "core/tokenizer/post_processor/post_processor.h"
#include "core/tokenizer/pre_tokenizers/pre_tokenizer.h"
#include "core/tokenizer/vocabulary/added_tokens.h"

namespace hotops::tokenizer {

// The stages that a tokenizer.json describes, in the order in which they run.
struct Pipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::unique_ptr<const Model> model;
  PostProcessor post_processor;
  Detokenizer detokenizer;
  std::string settings;  // The JSON without the model's vocabulary and merges.
};

// Decides where the word cache sits in a pipeline when offsets aren't needed. Each pre-tokenizer
// treats its pieces independently, so the steps after the cache only have to run on cache misses.
struct CachePlan {
  explicit CachePlan(const Pipeline& pipeline);

  // The first position after `from` at which a chunk may end, or text.size() if there is none.
  size_t next_boundary(std::string_view text, size_t from) const;

  size_t steps_before;   // Pre-tokenizers [0, steps_before) run on all text,
  size_t first_on_miss;  // and [first_on_miss, end_on_miss) only on cache misses.
  size_t end_on_miss;
  SharedSplitter splitter;  // Splits text into the words that are cached. May be null.
  std::vector<SharedSplitter> safe_splitters;
  // If set, it replaces the pipeline's model and last pre-tokenizer, and reads the text directly.
  std::unique_ptr<const Model> raw_model;
  // If set, the pre-tokenizer at this index needs to know whether a piece starts the text. Earlier
  // stages may edit that start, so they must track origins.
  std::optional<size_t> origins_until;
};

// The result is a view of `piece` or of `storage`, and may be empty.
Piece normalize(std::span<const Normalizer> normalizers, Piece piece,
                std::array<PieceStorage, 2>& storage);

// Runs steps[first:] and passes each resulting piece to `on_piece`. steps[i] uses scratch[i].
void pre_tokenize(std::span<const PreTokenizer> steps, size_t first, const Piece& piece,
                  std::span<StepScratch> scratch, NextStage on_piece);

}  // namespace hotops::tokenizer
