// What the normalizers of Hugging Face's tokenizers know about characters. Their normal forms are
// those of Unicode 9, BERT's categories those of 8, and graphemes those of 17.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace hotops::tokenizer {

// The canonical combining class: 0 for a starter.
uint8_t combining_class(char32_t code);

// The full decomposition of one character, or else the character itself.
class Decomposition {
 public:
  Decomposition(char32_t code, bool compatibly);

  std::u32string_view codes() const { return {codes_.data(), size_}; }

 private:
  static constexpr size_t kLongest = 18;  // That of U+FDFA.

  std::array<char32_t, kLongest> codes_;
  size_t size_ = 1;
};

// The primary composite of a pair, or 0 if it has none.
char32_t compose(char32_t first, char32_t second);

// Whether it is the second of any such pair.
bool composes_backward(char32_t code);

bool is_bert_control(char32_t code);
bool is_bert_ideograph(char32_t code);
bool is_bert_accent(char32_t code);

// Whether it stays in the grapheme of any ordinary character before it, or after it.
bool attaches_backward(char32_t code);
bool attaches_forward(char32_t code);

// Whether an extended grapheme cluster ends at a position inside the text. Flags aren't paired up.
bool is_grapheme_boundary(std::string_view text, size_t position);

}  // namespace hotops::tokenizer
