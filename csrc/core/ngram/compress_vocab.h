// Maps token ids to fewer, so that tokens that differ only in case, accents or white space share
// their n-grams. Both maps have an entry for each id.
#pragma once

#include <cstdint>
#include <vector>

#include "core/tokenizer/decoders/detokenizer.h"

namespace hotops::ngram {

// Numbers the tokens' keys in order of first appearance.
std::vector<int64_t> dense_token_map(const tokenizer::Detokenizer& detokenizer);

// The low `bits` bits, 1 to 63, of XXH3-64 of each token's key.
std::vector<int64_t> hashed_token_map(const tokenizer::Detokenizer& detokenizer, int bits);

}  // namespace hotops::ngram
