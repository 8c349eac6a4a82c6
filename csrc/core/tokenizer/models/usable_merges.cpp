#include "core/tokenizer/models/usable_merges.h"

#include <algorithm>

#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

using Rank = MergeRanks::Rank;
constexpr Rank kNoMerge = MergeRanks::kNoMerge;
// Replaying a token's merges takes quadratic time, so longer tokens keep all their merges.
constexpr size_t kMaxReplayedBytes = 128;

// Runs BPE on the symbols. Returns the rank of the merge that leaves one token, or kNoMerge.
Rank last_merge(std::vector<TokenId>& symbols, std::vector<Rank>& ranks,
                const std::vector<Merge>& merges, const MergeRanks& rank_of) {
  ranks.clear();
  for (size_t i = 1; i < symbols.size(); ++i) ranks.push_back(rank_of(symbols[i - 1], symbols[i]));
  while (ranks.size() > 1) {
    const auto best = std::ranges::min_element(ranks);
    if (*best == kNoMerge) return kNoMerge;
    const ptrdiff_t at = best - ranks.begin();
    symbols[at] = merges[*best].merged;
    symbols.erase(symbols.begin() + at + 1);
    ranks.erase(best);
    if (at > 0) ranks[at - 1] = rank_of(symbols[at - 1], symbols[at]);
    if (at < std::ssize(ranks)) ranks[at] = rank_of(symbols[at], symbols[at + 1]);
  }
  return ranks.empty() ? kNoMerge : ranks[0];
}

}  // namespace

std::vector<Merge> usable_merges(std::vector<Merge> merges, const Vocabulary& vocabulary) {
  std::vector<uint32_t> ways(vocabulary.size());
  for (const Merge& merge : merges) ++ways[merge.merged];
  if (std::ranges::none_of(ways, [](uint32_t count) { return count > 1; })) return merges;

  const MergeRanks rank_of(merges);
  std::vector<bool> is_replayed(vocabulary.size());
  std::vector<bool> is_usable(merges.size());
  std::vector<TokenId> symbols;
  std::vector<Rank> ranks;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const std::string_view token = ways[id] > 1 ? *vocabulary.token_of(id) : "";
    if (token.empty() || token.size() > kMaxReplayedBytes) continue;
    symbols.clear();
    for (size_t at = 0; at < token.size(); at += utf8_length(token[at])) {
      const std::string_view character = token.substr(at, utf8_length(token[at]));
      symbols.push_back(vocabulary.id_of(character).value_or(kNoToken));
    }
    is_replayed[id] = true;
    const Rank rank = last_merge(symbols, ranks, merges, rank_of);
    if (rank != kNoMerge) is_usable[rank] = true;
  }

  std::vector<Merge> usable;
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    if (is_usable[rank] || !is_replayed[merges[rank].merged]) usable.push_back(merges[rank]);
  }
  return usable;
}

}  // namespace hotops::tokenizer
