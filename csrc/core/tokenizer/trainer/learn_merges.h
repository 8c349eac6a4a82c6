#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/tokenizer/trainer/progress.h"
#include "core/tokenizer/trainer/word_counts.h"

namespace hotops::tokenizer {

// Symbols 0 to 255 are bytes, and merge i makes symbol 256 + i.
using Symbol = uint32_t;
using SymbolPair = std::array<Symbol, 2>;
using SymbolOfByte = std::array<Symbol, 256>;

// Merges the most frequent pair of adjacent symbols, again and again, until there are `max_merges`
// or no pair is seen `min_frequency` times. Ties go to the lowest left symbol, then the lowest
// right.
std::vector<SymbolPair> learn_merges(WordCounts words, const SymbolOfByte& symbol_of_byte,
                                     int64_t max_merges, int64_t min_frequency,
                                     TrainingProgress progress);

}  // namespace hotops::tokenizer
