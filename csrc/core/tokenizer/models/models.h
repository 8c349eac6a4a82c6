// The standard models of tokenizer.json.
#pragma once

#include <vector>

#include "core/tokenizer/models/merge_ranks.h"
#include "core/tokenizer/models/model.h"

namespace hotops::tokenizer::models {

struct BpeOptions {
  std::optional<std::string> unknown;  // Without it, unknown characters are dropped.
  std::string prefix;                  // Added to every character of a word but the first.
  std::string suffix;                  // Added to a word's last character.
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool ignore_merges = false;  // Whether a word that is a token stays whole.

  bool has_affixes() const { return !prefix.empty() || !suffix.empty(); }
};

// `merges` is in order of rank.
std::unique_ptr<const Model> bpe(SharedVocabulary vocabulary, std::vector<Merge> merges,
                                 BpeOptions options);

// `scores` is indexed by id.
std::unique_ptr<const Model> unigram(SharedVocabulary vocabulary, std::vector<double> scores,
                                     std::optional<TokenId> unknown, bool byte_fallback);

std::unique_ptr<const Model> word_piece(const Vocabulary& vocabulary, const std::string& unknown,
                                        const std::string& prefix, size_t max_characters);

std::unique_ptr<const Model> word_level(SharedVocabulary vocabulary, const std::string& unknown);

}  // namespace hotops::tokenizer::models
