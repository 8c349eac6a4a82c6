#pragma once

#include "core/tokenizer/models/merger.h"
#include "core/tokenizer/models/model.h"

namespace hotops::tokenizer::models {

// BPE that starts from a word's bytes. Null unless every byte that UTF-8 uses has a token.
std::unique_ptr<const Model> byte_bpe(const Vocabulary& vocabulary,
                                      std::shared_ptr<const Merger> merger, bool ignore_merges);

}  // namespace hotops::tokenizer::models
