#pragma once

#include "core/tokenizer/models/merger.h"
#include "core/tokenizer/models/model.h"

namespace hotops::tokenizer::models {

// BPE over a word's raw bytes. Null unless every byte that can occur in UTF-8 has a token.
std::unique_ptr<const Model> byte_bpe(const Vocabulary& vocabulary,
                                      std::shared_ptr<const Merger> merger, bool ignore_merges);

}  // namespace hotops::tokenizer::models
