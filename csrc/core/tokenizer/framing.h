// What a file does to one text's ids after the model: truncation, special tokens and padding.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/vocabulary.h"

namespace hotops::tokenizer {

// The ids of text i are ids[offsets[i]] up to ids[offsets[i + 1]].
struct PackedIds {
  Buffer<TokenId> ids;
  std::vector<int64_t> offsets;
};

// Special ids, with kNoToken wherever the text's ids go.
using Template = std::vector<TokenId>;

struct Truncation {
  size_t length;
  bool drops_left;
  bool only_second;  // of a pair, so that one text that is too long is an error
};

struct Padding {
  std::optional<size_t> length;  // Or else the batch's longest.
  size_t multiple;
  TokenId id;
  bool on_left;

  void apply(PackedIds& packed) const;
};

struct Framing {
  std::array<Template, 2> templates{{{kNoToken}, {kNoToken}}};  // Without special tokens, and with.
  size_t reserved = 0;  // What truncation leaves room for, with special tokens.
  std::optional<Truncation> truncation;
  std::optional<Padding> padding;

  // Appends one text's framed ids. `encode` appends its plain ones.
  void frame(Buffer<TokenId>& ids, bool with_special, bool truncates,
             FunctionRef<void()> encode) const;
};

}  // namespace hotops::tokenizer
