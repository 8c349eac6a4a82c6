#include "core/tokenizer/models/byte_symbols.h"

#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/text/byte_level.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

using splitters::byte_pair;
constexpr MergeRanks::Rank kNoMerge = MergeRanks::kNoMerge;
constexpr char32_t kFirstMultibyte = 0x80;
constexpr char32_t kTabledCharacters = 0x10000;

struct Edges {
  char first = 0;
  char last = 0;
  bool only_starts_a_character = false;
  bool only_ends_a_character = false;
};

Edges edges_of(std::string_view token) {
  return {token.front(), token.back(), token.size() < utf8_length(token[0]),
          std::ranges::all_of(token, is_continuation)};
}

}  // namespace

ByteSymbols::ByteSymbols(const ByteIds& byte_ids, const Merger& merger,
                         const Vocabulary& vocabulary)
    : byte_ids_(byte_ids),
      characters_(kTabledCharacters),
      crosses_start_(splitters::kBytePairs, kNoMerge),
      crosses_end_(splitters::kBytePairs, kNoMerge) {
  std::vector<Edges> edges(vocabulary.size());
  vocabulary.for_each([&](std::string_view token, TokenId id) {
    const std::optional<std::string> bytes = byte_level_to_bytes(token);
    if (bytes && !bytes->empty()) edges[id] = edges_of(*bytes);
  });
  std::vector<Rank> first_use(vocabulary.size(), kNoMerge);
  for (auto rank = static_cast<Rank>(merger.merges().size()); rank-- > 0;) {
    const Merge& merge = merger.merges()[rank];
    first_use[merge.left] = first_use[merge.right] = rank;
    const size_t pair = byte_pair(edges[merge.left].last, edges[merge.right].first);
    if (edges[merge.right].only_starts_a_character) crosses_start_[pair] = rank;
    if (edges[merge.left].only_ends_a_character) crosses_end_[pair] = rank;
  }
  for (char32_t code = kFirstMultibyte; code < kTabledCharacters; ++code) {
    const Character alone = merge_alone(to_utf8({&code, 1}), merger);
    if (alone.id != kNoToken && alone.highest_rank < first_use[alone.id]) characters_[code] = alone;
  }
}

ByteSymbols::Character ByteSymbols::merge_alone(std::string_view character,
                                                const Merger& merger) const {
  const auto join = [&](Character left, Character right) -> Character {
    const Rank rank = merger.rank_of(left.id, right.id);
    if (rank == kNoMerge) return {};
    return {merger.merges()[rank].merged, std::max({rank, left.highest_rank, right.highest_rank})};
  };
  const auto byte = [&](size_t i) {
    return Character{byte_ids_[static_cast<uint8_t>(character[i])], 0};
  };
  const Character start = join(byte(0), byte(1));
  if (character.size() == 2) return start;
  const Character end = join(byte(1), byte(2));
  return start.highest_rank <= end.highest_rank ? join(start, byte(2)) : join(byte(0), end);
}

void ByteSymbols::append(std::string_view word, Buffer<TokenId>& symbols) const {
  TokenId* out = symbols.make_room(word.size());
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    const char32_t code = read_utf8(word, end);
    if (code < kFirstMultibyte) {
      *out++ = byte_ids_[code];
      continue;
    }
    Rank first_crossing = kNoMerge;
    if (begin > 0) first_crossing = crosses_start_[byte_pair(word[begin - 1], word[begin])];
    if (end < word.size()) {
      first_crossing = std::min(first_crossing, crosses_end_[byte_pair(word[end - 1], word[end])]);
    }
    if (code < kTabledCharacters && characters_[code].highest_rank < first_crossing) {
      *out++ = characters_[code].id;
      continue;
    }
    for (size_t i = begin; i < end; ++i) *out++ = byte_ids_[static_cast<uint8_t>(word[i])];
  }
  symbols.commit(out);
}

void ByteSymbols::append_bytes(std::string_view bytes, Buffer<TokenId>& symbols) const {
  TokenId* out = symbols.make_room(bytes.size());
  for (const uint8_t byte : bytes) *out++ = byte_ids_[byte];
  symbols.commit(out);
}

}  // namespace hotops::tokenizer
