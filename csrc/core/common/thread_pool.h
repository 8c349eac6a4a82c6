#pragma once

#include "core/common/function_ref.h"

namespace hotops {

// Calls `work` on this thread, and on up to `workers` pooled threads that arrive before that call
// returns. Then waits for them. `work` must not throw. A forked child starts with an empty pool.
void run_on_workers(int workers, FunctionRef<void()> work);

}  // namespace hotops
