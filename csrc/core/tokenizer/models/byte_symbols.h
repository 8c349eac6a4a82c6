#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "core/tokenizer/models/merger.h"

namespace hotops::tokenizer {

using ByteIds = std::array<TokenId, 256>;

// Turns a word into the symbols from which byte-level BPE starts. Outside ASCII, most merges only
// put a character's bytes together again, so it gives the character's token where that is exact.
// Until a character is whole, no merge happens whose rank is above the highest of its own. So it is
// exact if all merges that could take a part of the character, or its token, have a higher rank.
class ByteSymbols {
 public:
  ByteSymbols(const ByteIds& byte_ids, const Merger& merger, const Vocabulary& vocabulary);

  // `word` is valid UTF-8.
  void append(std::string_view word, Buffer<TokenId>& symbols) const;
  void append_bytes(std::string_view bytes, Buffer<TokenId>& symbols) const;

 private:
  using Rank = MergeRanks::Rank;

  struct Character {
    TokenId id = kNoToken;
    Rank highest_rank = MergeRanks::kNoMerge;
  };

  Character merge_alone(std::string_view character, const Merger& merger) const;

  ByteIds byte_ids_;
  std::vector<Character> characters_;  // By code, of up to three bytes.
  // By the two bytes at a character's edge: the lowest rank that takes a part of it across.
  std::vector<Rank> takes_start_;
  std::vector<Rank> takes_end_;
};

}  // namespace hotops::tokenizer
