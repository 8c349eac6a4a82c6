#include "core/ngram/compress_vocab.h"

#include <xxhash.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "core/tokenizer/unicode/unicode.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::ngram {
namespace {

// NFKD without its marks, in lower case, with each run of blanks as one space. NFKD reorders only
// marks, so it can go a character at a time.
std::u32string fold(std::string_view text) {
  std::u32string folded;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = tokenizer::read_utf8(text, position);
    for (const char32_t code : tokenizer::decompose_compatibly(character)) {
      if (code == ' ' || code == '\t' || code == '\r' || code == '\n') {
        if (!folded.ends_with(' ')) folded.push_back(' ');
      } else if (!tokenizer::is_mark(code)) {
        folded.push_back(tokenizer::to_lowercase(code));
      }
    }
  }
  return folded;
}

void trim(std::u32string& text) {
  const auto is_visible = [classes = tokenizer::CharClasses()](char32_t code) {
    return (classes[code] & tokenizer::kWhite) == 0;
  };
  text.erase(std::find_if(text.rbegin(), text.rend(), is_visible).base(), text.end());
  text.erase(text.begin(), std::find_if(text.begin(), text.end(), is_visible));
}

std::string token_key(const tokenizer::Detokenizer& detokenizer, int64_t id) {
  const std::string text = detokenizer.decode({&id, 1}, /*skip_special_tokens=*/false);
  if (text.find(tokenizer::kReplacementCharacter) != std::string::npos) {
    return std::string(detokenizer.token_of(id).value_or(""));
  }
  std::u32string key = fold(text);
  if (key != U" ") trim(key);
  // DeepSeek protects a lone space from trimming by writing it as U+E000 and then changing it back,
  // so a real U+E000 also becomes a space.
  std::replace(key.begin(), key.end(), U'\uE000', U' ');
  return key.empty() ? text : tokenizer::to_utf8(key);
}

}  // namespace

std::vector<int64_t> dense_token_map(const tokenizer::Detokenizer& detokenizer) {
  std::unordered_map<std::string, int64_t> numbers;
  std::vector<int64_t> map(detokenizer.size());
  for (int64_t id = 0; id < std::ssize(map); ++id) {
    map[id] = numbers.try_emplace(token_key(detokenizer, id), std::ssize(numbers)).first->second;
  }
  return map;
}

std::vector<int64_t> hashed_token_map(const tokenizer::Detokenizer& detokenizer, int bits) {
  if (bits < 1 || bits > 63) {
    throw std::invalid_argument("bits: expected an integer from 1 to 63, got " +
                                std::to_string(bits));
  }
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  std::vector<int64_t> map(detokenizer.size());
  for (int64_t id = 0; id < std::ssize(map); ++id) {
    const std::string key = token_key(detokenizer, id);
    map[id] = static_cast<int64_t>(XXH3_64bits(key.data(), key.size()) & mask);
  }
  return map;
}

}  // namespace hotops::ngram
