// The last stage of encoding one text: truncation, special tokens such as [CLS] or <s>, and
// padding. loader/post_processor_json.cpp reads it from tokenizer.json.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/tokenizer/packed_ids.h"

namespace hotops::tokenizer {

// The layout of the output: the ids of special tokens, and kNoToken where the text's ids go.
using Template = std::vector<TokenId>;

struct Truncation {
  size_t length;
  bool drops_left;
  bool only_second;  // The OnlySecond strategy: a single text that is too long is an error.
};

struct Padding {
  std::optional<size_t> length;  // If unset, the length of the batch's longest text.
  size_t multiple;
  TokenId id;
  bool on_left;

  void apply(PackedIds& packed) const;
};

struct PostProcessor {
  // Indexed by whether special tokens are added.
  std::array<Template, 2> templates{{{kNoToken}, {kNoToken}}};
  size_t reserved = 0;  // How many special tokens are added. Truncation leaves room for them.
  std::optional<Truncation> truncation;
  std::optional<Padding> padding;

  // Appends one text's ids, truncated and with the template applied. `encode` must append the
  // text's plain ids to `ids`.
  void apply(Buffer<TokenId>& ids, bool with_special, bool truncates,
             FunctionRef<void()> encode) const;
};

}  // namespace hotops::tokenizer
