#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace hotops::ops {

// For ATen calls whose dtypes are already settled. Autocast may also be on in a backward pass.
struct WithoutAutocast : c10::impl::ExcludeDispatchKeyGuard {
  WithoutAutocast() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
};

}  // namespace hotops::ops
