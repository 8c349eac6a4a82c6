#include "ops/nn/fp8_weight_cache.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ops/common/device.h"

namespace hotops::ops {
namespace {

using at::Tensor;

struct CachedFp8Weight {
  Fp8Matrix matrix;
  Tensor fingerprints;
  int64_t last_use = 0;  // Uses are numbered from 1, across all copies.
};

// The copies of the weights in one storage.
struct Fp8Copies {
  // A view's offset, sizes and strides, and its dtype.
  using View = std::pair<std::array<int64_t, 5>, at::ScalarType>;

  // It keeps no memory alive, but no other storage can get the address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::map<View, CachedFp8Weight> of_views;

  // FSDP resizes a weight's storage to nothing between its uses.
  [[nodiscard]] bool has_weights() const {
    const auto alive = storage.lock();
    return alive && alive->nbytes() > 0;
  }
};

// A tensor holds this, so the copies are freed with it, or when `.to()` replaces its data. Neither
// the CPU nor CUDA has a use for that slot, and it is not saved or copied with the values.
struct Fp8CopiesOwner : c10::BackendMeta {
  std::shared_ptr<Fp8Copies> copies;
};

class Fp8WeightCache {
 public:
  void attach(const Tensor& weight) {
    const std::scoped_lock lock(mutex_);
    if (!enabled_) return;
    std::shared_ptr<Fp8Copies> copies = find(weight);
    if (!copies) {
      drop_unused();
      copies = std::make_shared<Fp8Copies>(Fp8Copies{weight.storage().getWeakStorageImpl(), {}});
      by_storage_[weight.storage().unsafeGetStorageImpl()] = copies;
    }
    c10::TensorImpl* holder = (weight.is_view() ? weight._base() : weight).unsafeGetTensorImpl();
    const auto* present = dynamic_cast<Fp8CopiesOwner*>(holder->get_backend_meta());
    if (present != nullptr && present->copies == copies) return;
    auto owner = c10::make_intrusive<Fp8CopiesOwner>();
    owner->copies = std::move(copies);
    holder->set_backend_meta(std::move(owner));
  }

  // The up-to-date copy, or an undefined one unless the weight is attached. `known_use` is the
  // number of the caller's last use of it, or 0, and becomes that of this use.
  Fp8Matrix current(const Tensor& weight, int64_t& known_use) {
    const std::scoped_lock lock(mutex_);
    const std::shared_ptr<Fp8Copies> copies = enabled_ ? find(weight) : nullptr;
    if (!copies) return {};
    // A layer that FSDP reshards was the last one to run.
    const std::shared_ptr<Fp8Copies> previous = std::exchange(last_used_, copies).lock();
    if (previous && !previous->has_weights()) drop_unused();

    const Fp8Copies::View view{{weight.storage_offset(), weight.size(0), weight.size(1),
                                weight.stride(0), weight.stride(1)},
                               weight.scalar_type()};
    auto found = copies->of_views.find(view);
    if (found == copies->of_views.end()) {
      drop_unused();
      found = copies->of_views.emplace(view, first_copy(padded_for_fp8(weight, 2))).first;
    } else if (const CachedFp8Weight& copy = found->second; copy.last_use != known_use) {
      quantize_changed_rows(copy.matrix, copy.fingerprints, padded_for_fp8(weight, 2),
                            /*is_new=*/false);
    }
    known_use = found->second.last_use = ++uses_;
    return found->second.matrix;
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [storage, weak] : by_storage_) {
      if (const auto copies = weak.lock()) copies->of_views.clear();
    }
  }

  void enable(bool enabled) {
    const std::scoped_lock lock(mutex_);
    enabled_ = enabled;
  }

 private:
  [[nodiscard]] std::shared_ptr<Fp8Copies> find(const Tensor& weight) const {
    const auto found = by_storage_.find(weight.storage().unsafeGetStorageImpl());
    return found == by_storage_.end() ? nullptr : found->second.lock();
  }

  static CachedFp8Weight first_copy(const Tensor& rows) {
    CachedFp8Weight copy;
    {
      const c10::InferenceMode updated_later(false);
      copy = {empty_fp8(rows, rows.size(0), rows.size(1)),
              empty_on(rows, {rows.size(0)}, at::kLong)};
    }
    quantize_changed_rows(copy.matrix, copy.fingerprints, rows, /*is_new=*/true);
    return copy;
  }

  void drop_unused() {
    std::erase_if(by_storage_, [](const auto& entry) {
      const std::shared_ptr<Fp8Copies> copies = entry.second.lock();
      if (copies && !copies->has_weights()) copies->of_views.clear();
      return !copies;
    });
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Fp8Copies>> by_storage_;
  std::weak_ptr<Fp8Copies> last_used_;
  int64_t uses_ = 0;
  bool enabled_ = true;
};

Fp8WeightCache& fp8_weight_cache() {
  static Fp8WeightCache cache;
  return cache;
}

// Work on one stream needs no events. It also keeps copies out of CUDA graphs and their memory
// pools, since graphs are warmed up and captured on other streams.
bool uses_default_stream(const Tensor& weight) {
  bool is_default = true;
  if (weight.is_cuda()) on_gpu(weight, [&](auto stream) { is_default = stream == nullptr; });
  return is_default;
}

}  // namespace

void cache_fp8_weight(const Tensor& weight) { fp8_weight_cache().attach(weight); }

Tensor blank_fp8_receipt() { return at::zeros({1}, at::kLong); }

Fp8Matrix fp8_weight(const Tensor& weight, const Tensor& receipt) {
  // A saved-tensor hook may have moved or converted it.
  const bool has_receipt =
      receipt.defined() && receipt.is_cpu() && receipt.scalar_type() == at::kLong;
  int64_t blank = 0;
  int64_t& known_use = has_receipt ? *receipt.mutable_data_ptr<int64_t>() : blank;
  const Fp8Matrix cached =
      uses_default_stream(weight) ? fp8_weight_cache().current(weight, known_use) : Fp8Matrix();
  return cached.defined() ? cached : quantize_joined(padded_for_fp8(weight, 2));
}

void clear_fp8_weight_cache() { fp8_weight_cache().clear(); }

void set_fp8_weight_cache(bool enabled) {
  fp8_weight_cache().enable(enabled);
  if (!enabled) clear_fp8_weight_cache();
}

}  // namespace hotops::ops
