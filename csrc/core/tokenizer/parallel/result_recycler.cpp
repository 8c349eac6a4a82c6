#include "core/tokenizer/parallel/result_recycler.h"

namespace hotops::tokenizer {
namespace {

// Shorter texts neither gain from the kept nor take it from the long ones.
constexpr size_t kLeastText = 256 << 10;
constexpr size_t kLeastIds = 16 << 10;
constexpr size_t kMostIds = 16 << 20;
// Each result lowers the remembered density by this factor, unless its own is higher.
constexpr double kDensityDecay = 0.95;

}  // namespace

Buffer<TokenId> ResultRecycler::take(size_t text_length) {
  if (text_length < kLeastText) return {};
  const std::unique_ptr<PackedIds> kept(kept_.exchange(nullptr));
  const auto likely_ids = static_cast<size_t>(density_ * static_cast<double>(text_length));
  // To enlarge it may be to copy it.
  if (!kept || likely_ids >= kept->ids.capacity()) return {};
  kept->ids.clear();
  return std::move(kept->ids);
}

std::shared_ptr<PackedIds> ResultRecycler::lend(PackedIds packed, size_t text_length) {
  const size_t count = packed.ids.size();
  if (text_length < kLeastText || count < kLeastIds || count > kMostIds) {
    packed.ids.shrink_to_fit();
    return std::make_shared<PackedIds>(std::move(packed));
  }
  density_ = std::max(static_cast<double>(count) / static_cast<double>(text_length),
                      kDensityDecay * density_);
  // The next batch may be a little larger.
  if (packed.ids.capacity() > count + count / 4) packed.ids.shrink_to(count + count / 8);
  const auto give_back = [owner = weak_from_this()](PackedIds* result) {
    result->offsets = std::vector<int64_t>();
    const std::shared_ptr<ResultRecycler> recycler = owner.lock();
    delete (recycler ? recycler->kept_.exchange(result) : result);
  };
  return {new PackedIds(std::move(packed)), give_back};
}

}  // namespace hotops::tokenizer
