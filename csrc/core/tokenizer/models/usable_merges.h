#pragma once

#include "core/tokenizer/models/merge_ranks.h"

namespace hotops::tokenizer {

// Drops the merges that can never apply. A file converted from SentencePiece or tiktoken lists
// every way to split each token in two, and about half of its merges are dead.
//
// As long as no merge crosses the ends of a substring, the merges inside it run as they would on
// the substring alone. So a token can only be made by the last merge of encoding its own text. This
// requires that all symbols start as single characters, without a prefix or suffix.
std::vector<Merge> usable_merges(std::vector<Merge> merges, const Vocabulary& vocabulary);

}  // namespace hotops::tokenizer
