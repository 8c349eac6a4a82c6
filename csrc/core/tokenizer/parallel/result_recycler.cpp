#include "core/tokenizer/parallel/result_recycler.h"

namespace hotops::tokenizer {
namespace {

// Shorter texts gain nothing from recycling, and must not take the buffer from long ones.
constexpr size_t kMinText = 256 << 10;
constexpr size_t kMinIds = 16 << 10;
constexpr size_t kMaxIds = 16 << 20;
// Each result lowers the remembered density by this factor, unless its own is higher.
constexpr double kDensityDecay = 0.95;

}  // namespace

Buffer<TokenId> ResultRecycler::take(size_t text_length) {
  if (text_length < kMinText) return {};
  const std::unique_ptr<PackedIds> kept(kept_.exchange(nullptr));
  const auto likely_ids = static_cast<size_t>(density_ * static_cast<double>(text_length));
  // Free a buffer that is too small: growing it might copy it.
  if (!kept || likely_ids >= kept->ids.capacity()) return {};
  kept->ids.clear();
  return std::move(kept->ids);
}

std::shared_ptr<PackedIds> ResultRecycler::share(PackedIds packed, size_t text_length) {
  const size_t count = packed.ids.size();
  if (text_length < kMinText || count < kMinIds || count > kMaxIds) {
    packed.ids.shrink_to_fit();
    return std::make_shared<PackedIds>(std::move(packed));
  }
  density_ = std::max(static_cast<double>(count) / static_cast<double>(text_length),
                      kDensityDecay * density_);
  // The next batch may be a little larger.
  if (packed.ids.capacity() > count + count / 4) packed.ids.shrink_to(count + count / 8);
  const auto recycle = [owner = weak_from_this()](PackedIds* result) {
    result->offsets = std::vector<int64_t>();
    const std::shared_ptr<ResultRecycler> recycler = owner.lock();
    delete (recycler ? recycler->kept_.exchange(result) : result);
  };
  return {new PackedIds(std::move(packed)), recycle};
}

}  // namespace hotops::tokenizer
