// The character data of the normalizers of Hugging Face's tokenizers, which mixes Unicode versions:
// 9 for normal forms, 8 for BERT's categories and 17 for graphemes. Format 2.0 has newer
// normal forms.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/tokenizer/format.h"

namespace hotops::tokenizer {

// The canonical combining class: 0 for a starter.
uint8_t combining_class(char32_t code, Format format);

// The full decomposition of one character, or else the character itself.
class Decomposition {
 public:
  Decomposition(char32_t code, bool compatibly, Format format);

  std::u32string_view codes() const { return {codes_.data(), size_}; }

 private:
  static constexpr size_t kLongest = 18;  // That of U+FDFA.

  std::array<char32_t, kLongest> codes_;
  size_t size_ = 1;
};

// The primary composite of a pair, or 0 if it has none.
char32_t compose(char32_t first, char32_t second, Format format);

// Whether `code` is the second character of any pair that composes.
bool composes_backward(char32_t code, Format format);

bool is_bert_control(char32_t code);
bool is_bert_ideograph(char32_t code);
bool is_bert_accent(char32_t code);

// Whether `code` joins the grapheme of an ordinary character before it, or after it.
bool attaches_backward(char32_t code);
bool attaches_forward(char32_t code);

// Whether an extended grapheme cluster ends at `position`, which is inside the text. The rule that
// pairs regional indicators into flags is not applied.
bool is_grapheme_boundary(std::string_view text, size_t position);

}  // namespace hotops::tokenizer
