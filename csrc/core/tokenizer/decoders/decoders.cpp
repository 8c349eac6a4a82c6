#include "core/tokenizer/decoders/decoders.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>
#include <utility>

#include "core/tokenizer/regex/pattern.h"
#include "core/tokenizer/text/byte_level.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer::decoders {
namespace {

using Tokens = std::vector<std::string>;

// An empty pattern matches around every character.
void replace_all(std::string& text, std::string_view pattern, std::string_view content) {
  std::string result;
  size_t done = 0;
  for (size_t found = text.find(pattern); found != std::string::npos;
       found = text.find(pattern, found + std::max<size_t>(pattern.size(), 1))) {
    if (is_continuation(text[found])) continue;
    result.append(text, done, found - done).append(content);
    done = found + pattern.size();
  }
  text = std::move(result.append(text, done));
}

void clean_up_spaces(std::string& token) {
  constexpr std::pair<std::string_view, std::string_view> kRules[] = {
      {" .", "."},   {" ?", "?"},     {" !", "!"},    {" ,", ","},
      {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},  {" do not", " don't"},
      {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
  for (const auto& [pattern, content] : kRules) replace_all(token, pattern, content);
}

// The byte that a token like <0x0A> stands for.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  const char* digits = &token[token[3] == '+' ? 4 : 3];  // tokenizers accepts a sign here.
  if (std::from_chars(digits, &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

Decoder byte_level() {
  return [](Tokens& tokens) {
    std::string bytes;
    for (const std::string& token : tokens) bytes += byte_level_to_bytes(token).value_or(token);
    tokens = {replace_invalid_utf8(std::move(bytes))};
  };
}

Decoder byte_fallback() {
  return [](Tokens& tokens) {
    Tokens result;
    std::string run;
    const auto flush = [&] {
      if (valid_utf8_prefix(run) < run.size()) {
        result.insert(result.end(), run.size(), std::string(kReplacementCharacter));
      } else if (!run.empty()) {
        result.push_back(run);
      }
      run.clear();
    };
    for (std::string& token : tokens) {
      if (const std::optional<char> byte = fallback_byte(token)) {
        run.push_back(*byte);
      } else {
        flush();
        result.push_back(std::move(token));
      }
    }
    flush();
    tokens = std::move(result);
  };
}

Decoder fuse(std::string separator) {
  return [separator = std::move(separator)](Tokens& tokens) {
    std::string text;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (i > 0) text += separator;
      text += tokens[i];
    }
    tokens = {std::move(text)};
  };
}

Decoder replace(std::shared_ptr<const Pattern> pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](Tokens& tokens) {
    for (std::string& token : tokens) {
      if (token.empty()) continue;
      std::string result;
      size_t done = 0;
      pattern->for_each_match(token, [&](Span match) {
        result.append(token, done, match.begin - done).append(content);
        done = match.end;
      });
      token = std::move(result.append(token, done));
    }
  };
}

Decoder strip(std::string character, size_t from_start, size_t from_end) {
  return [character = std::move(character), from_start, from_end](Tokens& tokens) {
    for (std::string& token : tokens) {
      std::string_view rest = token;
      for (size_t i = 0; i < from_start && rest.starts_with(character); ++i) {
        rest.remove_prefix(character.size());
      }
      for (size_t i = 0; i < from_end && rest.ends_with(character); ++i) {
        rest.remove_suffix(character.size());
      }
      token = std::string(rest);
    }
  };
}

Decoder metaspace(std::string replacement, bool was_prepended) {
  return [replacement = std::move(replacement), was_prepended](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      replace_all(tokens[i], replacement, i == 0 && was_prepended ? "" : " ");
    }
  };
}

Decoder word_piece(std::string prefix, bool cleanup) {
  return [prefix = std::move(prefix), cleanup](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::string& token = tokens[i];
      if (i > 0 && token.starts_with(prefix)) {
        token.erase(0, prefix.size());
      } else if (i > 0) {
        token.insert(0, 1, ' ');
      }
      if (cleanup) clean_up_spaces(token);
    }
  };
}

Decoder word_suffix(std::string suffix) {
  return [suffix = std::move(suffix)](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      replace_all(tokens[i], suffix, i + 1 == tokens.size() ? "" : " ");
    }
  };
}

Decoder ctc(std::string pad_token, std::string word_delimiter, bool cleanup) {
  return [pad_token = std::move(pad_token), word_delimiter = std::move(word_delimiter),
          cleanup](Tokens& tokens) {
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
    for (std::string& token : tokens) {
      replace_all(token, pad_token, "");
      if (!cleanup) continue;
      clean_up_spaces(token);
      replace_all(token, word_delimiter, " ");
    }
    std::erase(tokens, "");
  };
}

}  // namespace hotops::tokenizer::decoders
