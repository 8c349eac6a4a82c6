#pragma once

#include <vector>

#include "core/pq/views.h"

namespace hotops::pq {

// Orders the codes so that each aligned run of `leaf_size`, and of kFanOut such runs and so on, is
// compact. The order decides only how fast a search is, never its result.
std::vector<int32_t> spatial_order(const Codewords& codewords, const Codes& codes, int leaf_size,
                                   int threads);

}  // namespace hotops::pq
