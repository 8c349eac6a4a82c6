#include "core/tokenizer/models/merge_ranks.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace hotops::tokenizer {
namespace {

constexpr uint64_t kEmpty = UINT64_MAX;

[[noreturn]] void refuse(const std::string& problem) {
  throw std::invalid_argument("model.merges: " + problem);
}

}  // namespace

MergeRanks::MergeRanks(const std::vector<Merge>& merges)
    : slots_(std::bit_ceil(merges.size() * 5 / 4 + 64), kEmpty),
      salts_(slots_.size() / 4),
      shift_(64 - std::countr_zero(slots_.size())) {
  if (merges.size() > kNoMerge) refuse("the limit is " + std::to_string(kNoMerge) + " merges");
  std::vector<std::vector<uint64_t>> buckets(salts_.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const uint64_t key = key_of(merges[rank].left, merges[rank].right);
    std::vector<uint64_t>& bucket = buckets[bucket_of(key)];
    std::erase_if(bucket, [&](uint64_t entry) { return (entry ^ key) < kNoMerge; });
    bucket.push_back(key | rank);
  }

  // The fullest buckets choose first, while the table is emptiest.
  std::sort(buckets.begin(), buckets.end(),
            [](const auto& first, const auto& second) { return first.size() > second.size(); });
  for (const std::vector<uint64_t>& bucket : buckets) {
    if (bucket.empty()) break;
    uint16_t& salt = salts_[bucket_of(bucket[0])];
    while (!try_to_place(bucket, salt)) {
      if (++salt == 0) refuse("too many pairs have the same hash");
    }
  }
}

bool MergeRanks::try_to_place(const std::vector<uint64_t>& bucket, uint16_t salt) {
  for (size_t placed = 0; placed < bucket.size(); ++placed) {
    uint64_t& slot = slots_[slot_of(bucket[placed], salt)];
    if (slot != kEmpty) {
      for (size_t i = 0; i < placed; ++i) slots_[slot_of(bucket[i], salt)] = kEmpty;
      return false;
    }
    slot = bucket[placed];
  }
  return true;
}

}  // namespace hotops::tokenizer
