#pragma once

#include "core/tokenizer/models/merge_ranks.h"

namespace hotops::tokenizer {

// A file converted from SentencePiece or tiktoken lists every way to split a token in two. But
// while no merge crosses a stretch of text, those inside it happen as they would alone. So only the
// merge that completes a token's own text can ever make it, and this drops the others.
// All symbols that merge must start as single characters, without affixes.
std::vector<Merge> usable_merges(std::vector<Merge> merges, const Vocabulary& vocabulary);

}  // namespace hotops::tokenizer
