#pragma once

#include <cstdint>

#include "core/common/function_ref.h"

namespace hotops::tokenizer {

// Called often during training, on the caller's thread, with the number of merges learned so far.
// It stops the training by throwing.
using TrainingProgress = FunctionRef<void(int64_t)>;

}  // namespace hotops::tokenizer
