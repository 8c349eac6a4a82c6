#pragma once

#include <functional>
#include <vector>

#include "core/tokenizer/format.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

// One step of normalization. Its input is never empty, and its caller calls finish().
using Normalizer = std::function<void(Rewriter& rewriter)>;

class JsonField;
// A null field gives no steps.
std::vector<Normalizer> read_normalizers(const JsonField& field, Format format);

}  // namespace hotops::tokenizer
