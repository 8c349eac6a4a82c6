#include "core/tokenizer/spare_result.h"

namespace hotops::tokenizer {
namespace {

// Shorter texts neither gain from the spare nor take it from the long ones.
constexpr size_t kLeastText = 256 << 10;
constexpr size_t kMostIds = (64 << 20) / sizeof(TokenId);

}  // namespace

Buffer<TokenId> SpareResult::take(size_t text_length) {
  if (text_length < kLeastText) return {};
  const std::unique_ptr<Result> spare(kept_.exchange(nullptr));
  if (!spare) return {};
  Buffer<TokenId>& ids = spare->packed.ids;
  const double growth = static_cast<double>(text_length) / static_cast<double>(spare->text_length);
  // To enlarge it may be to copy it.
  if (growth * static_cast<double>(ids.size()) >= static_cast<double>(ids.capacity())) return {};
  ids.clear();
  return std::move(ids);
}

std::shared_ptr<PackedIds> SpareResult::lend(PackedIds packed, size_t text_length) {
  const size_t count = packed.ids.size();
  if (text_length < kLeastText || count == 0 || count > kMostIds) {
    packed.ids.shrink_to_fit();
    return std::make_shared<PackedIds>(std::move(packed));
  }
  // The next batch may be a little larger.
  if (packed.ids.capacity() > count + count / 4) packed.ids.shrink_to(count + count / 8);
  const auto give_back = [home = weak_from_this()](Result* result) {
    result->packed.offsets = std::vector<int64_t>();
    const std::shared_ptr<SpareResult> spare = home.lock();
    delete (spare ? spare->kept_.exchange(result) : result);
  };
  const std::shared_ptr<Result> result(new Result{std::move(packed), text_length}, give_back);
  return {result, &result->packed};
}

}  // namespace hotops::tokenizer
