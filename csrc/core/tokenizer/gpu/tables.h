#pragma once

#include "core/tokenizer/gpu/step.h"
#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer::gpu {

// A tokenizer's tables in a GPU's memory. They never change, so any stream may read them.
class Tables {
  std::vector<std::shared_ptr<const void>> memory_;

 public:
  // Throws std::invalid_argument, with the part's name, for a tokenizer that the steps can't run.
  Tables(Device& device, const Pipeline& pipeline, const CachePlan& plan);

  WordRule rule;
  Format format;
  bool has_nfc;
  CharClasses classes;
  const CharacterTraits* traits = nullptr;  // Only with NFC, or a token that has single_word.
  std::array<TokenSet, kTokenSets> tokens;
  WordTable whole_words;
  MergeTables merges;

 private:
  template <class Items>
  auto* keep(Device& device, const Items& items);
  TokenSet upload_tokens(Device& device, const AddedTokens& added);
  WordTable upload_words(Device& device, const Vocabulary& words);
};

}  // namespace hotops::tokenizer::gpu
