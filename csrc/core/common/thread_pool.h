#pragma once

#include "core/common/function_ref.h"

namespace hotops {

// Calls `work` on this thread, and on up to `helpers` pooled threads that arrive before that call
// returns. Then waits for them. `work` must not throw. A forked child starts with an empty pool.
void work_with_helpers(int helpers, FunctionRef<void()> work);

}  // namespace hotops
