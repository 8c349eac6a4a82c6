// The interfaces of the encoder's stages: added tokens cut a text into segments, a Splitter cuts a
// segment into words, and a Model turns each word that isn't cached into ids.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

class Model {
 public:
  virtual ~Model() = default;

  // May cut words further, where that can't change their ids: short words repeat more often.
  virtual void subdivide(std::string_view segment, WordStarts starts) const = 0;

  // Writes at most one id a byte, and returns their end.
  virtual TokenId* encode(std::string_view word, Buffer<uint64_t>& workspace,
                          TokenId* out) const = 0;
};

}  // namespace hotops::tokenizer
