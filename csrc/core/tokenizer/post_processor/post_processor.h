// The last stage of encoding one text: truncation, special tokens such as [CLS] or <s>, and
// padding. loader/post_processor_json.cpp reads it from tokenizer.json.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/tokenizer/packed_ids.h"

namespace hotops::tokenizer {

// One place in an encoded row: a special token, or all the tokens of one text.
struct Slot {
  TokenId id = kNoToken;  // kNoToken for a text.
  std::string token = "";
  int text = 0;  // 0 for the first text of a pair, and 1 for the second.
  uint32_t type_id = 0;
  // In Hugging Face's tokenizers, a template doesn't change the type of the windows that overflow.
  uint32_t overflow_type_id = 0;

  bool is_special() const { return id != kNoToken; }
};

using Template = std::vector<Slot>;

struct Truncation {
  enum class Strategy { kLongestFirst, kOnlyFirst, kOnlySecond };

  size_t length;
  size_t stride;  // How many tokens the windows that overflow share.
  Strategy strategy;
  bool drops_left;

  // How many ids a text may keep beside `reserved` special tokens.
  size_t room(size_t reserved) const;
  // Whether a single text that exceeds `room` is an error.
  bool refuses(size_t room) const { return strategy == Strategy::kOnlySecond && room > 0; }
};

struct Padding {
  std::optional<size_t> length;  // If unset, the length of the batch's longest text.
  std::optional<size_t> multiple;
  TokenId id;
  uint32_t type_id;
  std::string token;
  bool on_left;

  // The length that shorter texts are padded to, in a batch whose longest has `longest` ids.
  size_t width(size_t longest) const;
  void apply(PackedIds& packed) const;
};

struct PostProcessor {
  // The templates of a single text, indexed by whether special tokens are added.
  std::array<Template, 2> templates{Template(1), Template(1)};
  size_t reserved = 0;  // How many special tokens are added. Truncation leaves room for them.
  // One entry for each step that trims white space from offsets: whether it keeps a prefix space.
  std::vector<bool> trims;
  std::optional<Truncation> truncation;
  std::optional<Padding> padding;

  // Appends one text's ids, truncated and with the template applied. `encode` must append the
  // text's plain ids to `ids`.
  void apply(Buffer<TokenId>& ids, bool with_special, bool truncates,
             FunctionRef<void()> encode) const;
};

}  // namespace hotops::tokenizer
