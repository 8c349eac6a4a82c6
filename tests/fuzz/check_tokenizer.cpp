#include "check_tokenizer.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>

#include "core/common/portability.h"
#include "core/tokenizer/tokenizer.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {
namespace {

using Ids = std::vector<int64_t>;

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("expected that ") + claim);
}

bool is_utf8(std::string_view text) { return valid_utf8_prefix(text) == text.size(); }

// Returns nullopt if the call rejects its input. The message must be UTF-8, as Python decodes it.
template <class Call>
auto unless_refused(const Call& call) -> std::optional<decltype(call())> {
  try {
    return call();
  } catch (const std::invalid_argument& error) {
    require(is_utf8(error.what()), "an error's message is UTF-8");
    return std::nullopt;
  }
}

void check_decoding(const Tokenizer& tokenizer, const Ids& ids, bool skip_special) {
  const auto text =
      unless_refused([&] { return tokenizer.detokenizer().decode(ids, skip_special); });
  require(!text || is_utf8(*text), "decoded text is UTF-8");
}

void check_encoding(const Tokenizer& tokenizer, std::string_view bytes, bool split_special) {
  // An allocation of the exact size, so that a sanitizer sees any read past the end.
  const std::vector<char> copy(bytes.begin(), bytes.end());
  const Text text = std::string_view(copy.data(), copy.size());
  const std::optional<Ids> traced = unless_refused([&] {
    const std::vector<TokenId> ids = tokenizer.trace(text, split_special).ids;
    return Ids(ids.begin(), ids.end());
  });
  require(!traced || is_utf8(bytes), "invalid UTF-8 is refused");
  const auto post_processed = unless_refused([&] { return tokenizer.encode(text); });
  if (!traced) return;

  // A template may drop or repeat the text even without its special tokens.
  const bool is_bare = tokenizer.settings().find("\"single\"") == std::string::npos;
  const EncodeOptions bare{
      .add_special_tokens = false, .split_special_tokens = split_special, .file_lengths = false};
  std::optional<Ids> expected = is_bare ? traced : std::nullopt;
  for (const bool portable : {true, false}) {
    set_portable_only(portable);
    const Buffer<TokenId> buffer = tokenizer.encode(text, bare);
    const Ids ids(buffer.data(), buffer.data() + buffer.size());
    require(ids == expected.value_or(ids), "the cache and SIMD change no id");
    expected = ids;
  }
  check_decoding(tokenizer, *traced, split_special);
}

}  // namespace

bool check_tokenizer(std::string_view json) {
  const size_t cache_bytes = json.size() % 3 * 2000;
  const auto loaded =
      unless_refused([&] { return std::make_unique<Tokenizer>(json, cache_bytes); });
  if (!loaded) return false;
  const Tokenizer& tokenizer = **loaded;

  const nlohmann::json member = nlohmann::json::parse(tokenizer.settings())["text"];
  const std::string text = member.is_string() ? member.get<std::string>() : "";
  check_encoding(tokenizer, text, false);
  // This may start inside a character.
  check_encoding(tokenizer, std::string_view(text).substr(text.size() / 2), true);

  Ids any_ids;
  for (const uint8_t byte : text) any_ids.push_back(byte % (tokenizer.detokenizer().size() + 1));
  check_decoding(tokenizer, any_ids, false);
  return true;
}

}  // namespace hotops::tokenizer
