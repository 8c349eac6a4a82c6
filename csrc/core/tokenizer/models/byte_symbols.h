#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "core/tokenizer/models/merger.h"

namespace hotops::tokenizer {

using ByteIds = std::array<TokenId, 256>;

// Turns a word into the initial symbols of byte-level BPE. In non-ASCII text most merges only
// reassemble a character from its bytes, so this starts from the character's token when that can't
// change the result.
//
// Let r be the highest rank among the merges that assemble the character. No merge of a higher rank
// runs before the character is complete. So the shortcut is exact if every other merge that could
// use a part of the character, or its token, has a rank above r.
class ByteSymbols {
 public:
  ByteSymbols(const ByteIds& byte_ids, const Merger& merger, const Vocabulary& vocabulary);

  const ByteIds& byte_ids() const { return byte_ids_; }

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
  std::vector<Character> characters_;  // Indexed by code point, below U+10000.
  // Indexed by the two bytes around a character's start or end: the lowest rank of a merge that
  // joins a part of the character across that boundary.
  std::vector<Rank> crosses_start_;
  std::vector<Rank> crosses_end_;
};

}  // namespace hotops::tokenizer
