#pragma once

#include "core/tokenizer/pipeline/pipeline.h"

namespace hotops::tokenizer {

// Throws std::invalid_argument, with the name of the part of tokenizer.json at fault, unless the
// pipeline is at most NFC, one splitter that has a WordRule, and a BPE over raw bytes.
void check_gpu_support(const Pipeline& pipeline, const CachePlan& plan);

}  // namespace hotops::tokenizer
