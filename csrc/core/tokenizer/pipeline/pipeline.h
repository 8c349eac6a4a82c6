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

// The stages that a tokenizer.json describes, in the order in which text meets them.
struct Pipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::unique_ptr<const Model> model;
  PostProcessor post_processor;
  Detokenizer detokenizer;
  std::string settings;  // The file without the model's vocabulary and merges.
};

// Where the word cache goes in a pipeline, when only ids are wanted. Each step treats its pieces
// independently, so those after the cache need to run only for the words that it lacks.
struct CachePlan {
  explicit CachePlan(const Pipeline& pipeline);

  // The first place after `from` at which a chunk may end, or the text's size.
  size_t next_boundary(std::string_view text, size_t from) const;

  size_t steps_before;   // Pre-tokenizers [0, steps_before) run on all text,
  size_t first_on_miss;  // and [first_on_miss, end_on_miss) on a word that isn't cached.
  size_t end_on_miss;
  SharedSplitter splitter;  // May be null.
  std::vector<SharedSplitter> safe_cuts;
  // If set, it takes the place of the pipeline's model and its last pre-tokenizer.
  std::unique_ptr<const Model> raw_model;
  // If set, this step asks whether a piece starts the text, and the stages before it may rewrite
  // that start. So they must track origins.
  std::optional<size_t> origins_until;
};

// The result lies in `piece` or in `storage`, and may be empty.
Piece normalize(std::span<const Normalizer> normalizers, Piece piece,
                std::array<PieceStorage, 2>& storage);

// Runs `steps` from the one at `first`. Each has the scratch of the same index.
void pre_tokenize(std::span<const PreTokenizer> steps, size_t first, const Piece& piece,
                  std::span<StepScratch> scratch, NextStage on_piece);

}  // namespace hotops::tokenizer
