#include "core/tokenizer/models/merge_ranks.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

namespace hotops::tokenizer {
namespace {

constexpr uint64_t kEmpty = UINT64_MAX;
constexpr int kMaxAttempts = 32;

[[noreturn]] void refuse(const std::string& problem) {
  throw std::invalid_argument("model.merges: " + problem);
}

}  // namespace

MergeRanks::MergeRanks(const std::vector<Merge>& merges) {
  if (merges.size() > kNoMerge) refuse("the limit is " + std::to_string(kNoMerge) + " merges");
  slots_.resize(merges.size() * 5 / 4 + 64);
  salts_.resize(slots_.size() / 5);
  view_ = {.slot_count = slots_.size(),
           .bucket_count = salts_.size(),
           .slots = slots_.data(),
           .salts = salts_.data()};
  // Regular patterns of ids can collide badly under one multiplier, so retry with others.
  std::mt19937_64 multipliers;
  for (int attempts = 1; !try_to_build(merges); ++attempts) {
    if (attempts == kMaxAttempts) refuse("too many pairs have the same hash");
    view_.multiplier = multipliers() | 1;
  }
}

bool MergeRanks::try_to_build(const std::vector<Merge>& merges) {
  std::ranges::fill(slots_, kEmpty);
  std::ranges::fill(salts_, 0);
  // A counting sort by bucket. Afterwards ends[i] is the end of bucket i in `entries`.
  std::vector<uint32_t> ends(salts_.size() + 1);
  for (const Merge& merge : merges) ++ends[view_.bucket_of(key_of(merge.left, merge.right)) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<uint64_t> entries(merges.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const uint64_t key = key_of(merges[rank].left, merges[rank].right);
    entries[ends[view_.bucket_of(key)]++] = key | rank;
  }

  std::vector<std::span<uint64_t>> buckets;
  auto begin = entries.begin();
  for (size_t i = 0; i < salts_.size(); ++i) {
    const auto end = entries.begin() + ends[i];
    std::sort(begin, end, std::greater());
    const auto same_pair = [](uint64_t first, uint64_t second) {
      return (first ^ second) <= kNoMerge;
    };
    if (begin != end) buckets.emplace_back(begin, std::unique(begin, end, same_pair));
    begin = end;
  }

  // Place the largest buckets first, while the table has the most free slots.
  std::ranges::sort(buckets, std::greater(), std::ranges::size);
  for (const std::span<uint64_t> bucket : buckets) {
    uint16_t& salt = salts_[view_.bucket_of(bucket[0])];
    while (!try_to_place(bucket, salt)) {
      if (++salt == 0) return false;
    }
  }
  return true;
}

bool MergeRanks::try_to_place(std::span<const uint64_t> bucket, uint16_t salt) {
  for (size_t placed = 0; placed < bucket.size(); ++placed) {
    uint64_t& slot = slots_[view_.slot_of(bucket[placed], salt)];
    if (slot != kEmpty) {
      for (size_t i = 0; i < placed; ++i) slots_[view_.slot_of(bucket[i], salt)] = kEmpty;
      return false;
    }
    slot = bucket[placed];
  }
  return true;
}

}  // namespace hotops::tokenizer
