#include "core/tokenizer/models/byte_level_bpe.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <stdexcept>

#include "core/tokenizer/byte_level.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

constexpr MergeRanks::Rank kNoMerge = MergeRanks::kNoMerge;
constexpr size_t kBytePairs = 1 << 16;
// Scanning is quadratic, but beats a heap on words up to this long.
constexpr size_t kLongestScannedWord = 48;

size_t byte_pair(char first, char second) {
  return static_cast<uint8_t>(first) | static_cast<size_t>(static_cast<uint8_t>(second)) << 8;
}

// Orders candidate merges by rank, then by position.
uint64_t candidate(uint32_t rank, size_t position) { return uint64_t{rank} << 32 | position; }

}  // namespace

ByteLevelBpe::ByteLevelBpe(const Vocabulary& vocabulary, const std::vector<Merge>& merges)
    : rank_of_(merges), byte_pair_ranks_(kBytePairs, kNoMerge), cuts_(kBytePairs) {
  if (vocabulary.size() > MergeRanks::kNeverMerges) {
    throw std::invalid_argument("model.vocab: ids must be below " +
                                std::to_string(MergeRanks::kNeverMerges));
  }
  for (int byte = 0; byte < 256; ++byte) {
    const std::optional<TokenId> id = vocabulary.id_of(spell_byte(byte));
    if (!id && byte != 0xC0 && byte != 0xC1 && byte < 0xF5) {
      throw std::invalid_argument("model.vocab: a vocabulary without a token for byte " +
                                  std::to_string(byte) + " is not supported");
    }
    byte_ids_[byte] = id.value_or(0);
  }

  // Cuts go only beside characters beyond ASCII: elsewhere they cost more lookups than they save.
  for (size_t pair = 0; pair < kBytePairs; ++pair) {
    cuts_[pair] = (pair & 0x8080) != 0 && !is_continuation(static_cast<char>(pair >> 8));
  }
  for (const Merge& merge : merges) {
    const auto rank = static_cast<Rank>(merged_ids_.size());
    merged_ids_.push_back(merge.merged);

    const std::string left = spelled_bytes(vocabulary.token_of(merge.left).value()).value_or("");
    const std::string right = spelled_bytes(vocabulary.token_of(merge.right).value()).value_or("");
    if (left.empty() || right.empty()) continue;
    const size_t pair = byte_pair(left.back(), right.front());
    cuts_[pair] = 0;
    if (left.size() == 1 && right.size() == 1) byte_pair_ranks_[pair] = rank;
  }
}

// No token spans two bytes that no merge joins. In scripts that the vocabulary barely covers that
// cuts long, rare words into a few common pieces.
void ByteLevelBpe::subdivide(std::string_view segment, WordStarts starts) const {
  constexpr size_t kGroup = sizeof(uint64_t);
  const uint8_t* can_cut = cuts_.data();
  for (size_t base = kGroup; base + kGroup <= segment.size(); base += kGroup) {
    const char* bytes = segment.data() + base;
    uint64_t group = 0;
    std::memcpy(&group, bytes, kGroup);
    if ((group & 0x8080808080808080) == 0) continue;
    uint64_t cuts = 0;
    for (int i = kGroup - 1; i >= 0; --i) {
      cuts = 2 * cuts + can_cut[byte_pair(bytes[i - 1], bytes[i])];
    }
    starts[base / kBlockBytes] |= cuts << base % kBlockBytes;
  }
}

TokenId* ByteLevelBpe::encode(std::string_view word, Buffer<uint64_t>& workspace,
                              TokenId* out) const {
  if (word.size() <= kLongestScannedWord) return merge_by_scanning(word, out);
  if (word.size() > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("a single word has " + std::to_string(word.size()) +
                                " bytes; the limit is 2 GiB");
  }
  for (size_t i = 0; i < word.size(); ++i) out[i] = byte_ids_[static_cast<uint8_t>(word[i])];
  return merge_by_heap(word.size(), workspace, out);
}

// Both ways of merging keep a token at the position of its first byte, in a linked list. Here the
// list is the set bits of one integer, with a token that never merges at either end.
TokenId* ByteLevelBpe::merge_by_scanning(std::string_view word, TokenId* out) const {
  const size_t count = word.size();
  std::array<TokenId, kLongestScannedWord + 2> ids;
  std::array<uint64_t, kLongestScannedWord + 1> candidates;
  ids[0] = ids[count + 1] = MergeRanks::kNeverMerges;
  for (size_t i = 1; i < count; ++i) {
    ids[i] = byte_ids_[static_cast<uint8_t>(word[i - 1])];
    candidates[i] = candidate(byte_pair_ranks_[byte_pair(word[i - 1], word[i])], i);
  }
  ids[count] = byte_ids_[static_cast<uint8_t>(word.back())];

  uint64_t alive = (uint64_t{4} << count) - 1;
  const auto after = [&](size_t i) { return i + 1 + std::countr_zero(alive >> (i + 1)); };
  const auto scan = [&] {
    uint64_t best = candidate(kNoMerge, 0);
    for (size_t i = 1; i < count; ++i) best = std::min(best, candidates[i]);
    return best;
  };
  for (uint64_t best = scan(); best >> 32 != kNoMerge;) {
    const size_t at = static_cast<uint32_t>(best);
    const size_t absorbed = after(at);
    const size_t previous = std::bit_width(alive & ((uint64_t{1} << at) - 1)) - 1;
    alive ^= uint64_t{1} << absorbed;
    ids[at] = merged_ids_[best >> 32];
    // The scan leaves the two new pairs out, so that it runs while their lookups wait for memory.
    const uint64_t leftward = candidate(rank_of_(ids[previous], ids[at]), previous);
    const uint64_t rightward = candidate(rank_of_(ids[at], ids[after(at)]), at);
    candidates[previous] = candidates[at] = candidates[absorbed] = candidate(kNoMerge, 0);
    best = std::min({scan(), leftward, rightward});
    candidates[previous] = leftward;
    candidates[at] = rightward;
  }
  for (size_t i = 1; i <= count; i = after(i)) *out++ = ids[i];
  return out;
}

TokenId* ByteLevelBpe::merge_by_heap(size_t count, Buffer<uint64_t>& workspace,
                                     TokenId* ids) const {
  constexpr TokenId kAbsorbed = -1;
  // A token's length is stored at its first and its last byte, which links it to both neighbours.
  // A merge takes one candidate and adds two, so the heap never holds more than 2 * count.
  uint64_t* lengths = workspace.make_room(3 * count);
  uint64_t* heap = lengths + count;
  uint64_t* heap_end = heap;
  const auto rank_at = [&](size_t i) {
    const bool has_pair = ids[i] != kAbsorbed && i + lengths[i] < count;
    return has_pair ? rank_of_(ids[i], ids[i + lengths[i]]) : kNoMerge;
  };
  const auto offer = [&](size_t i) {
    const Rank rank = rank_at(i);
    if (rank == kNoMerge) return;
    *heap_end++ = candidate(rank, i);
    std::push_heap(heap, heap_end, std::greater());
  };

  std::fill_n(lengths, count, 1);
  for (size_t i = 0; i < count; ++i) offer(i);
  while (heap_end != heap) {
    std::pop_heap(heap, heap_end--, std::greater());
    const auto rank = static_cast<Rank>(*heap_end >> 32);
    const size_t at = static_cast<uint32_t>(*heap_end);
    if (rank_at(at) != rank) continue;  // A neighbouring merge came first.

    const size_t absorbed = at + lengths[at];
    const size_t length = lengths[at] + lengths[absorbed];
    ids[at] = merged_ids_[rank];
    ids[absorbed] = kAbsorbed;
    lengths[at] = lengths[at + length - 1] = length;
    offer(at);
    if (at > 0) offer(at - lengths[at - 1]);
  }
  return std::remove(ids, ids + count, kAbsorbed);
}

}  // namespace hotops::tokenizer
