#include "core/tokenizer/normalizers/charsmap.h"

#include <algorithm>

#include "core/tokenizer/loader/json_field.h"

namespace hotops::tokenizer {
namespace {

// A unit with the top bit is a leaf, which holds a replacement's position. Any other is a node:
// its label, two flags, and the offset of its children.
constexpr uint32_t kLeaf = 1U << 31;
constexpr uint32_t kLabel = 0xFF;
constexpr uint32_t kEndsKey = 1U << 8;
constexpr uint32_t kFarOffset = 1U << 9;
constexpr int kOffsetShift = 10;

// The standard maps need 33 bytes. A bound keeps a damaged one from inflating the text.
constexpr size_t kMaxReplacementBytes = 255;

std::string decode_base64(const JsonField& field) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<int8_t, 256> values{};
  values.fill(-1);
  for (size_t i = 0; i < kDigits.size(); ++i) values[kDigits[i]] = static_cast<int8_t>(i);

  std::string_view text = field.string();
  for (int i = 0; i < 2 && text.ends_with('='); ++i) text.remove_suffix(1);
  std::string bytes;
  uint32_t bits = 0;
  int bit_count = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const int8_t value = values[static_cast<uint8_t>(text[i])];
    if (value < 0) field.fail("expected base 64, but byte " + std::to_string(i) + " is no digit");
    bits = bits << 6 | value;
    bit_count += 6;
    if (bit_count >= 8) {
      bit_count -= 8;
      bytes.push_back(static_cast<char>(bits >> bit_count));
    }
  }
  return bytes;
}

uint32_t read_little_endian(std::string_view bytes, size_t position) {
  uint32_t value = 0;
  for (size_t i = 4; i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[position + i]);
  return value;
}

}  // namespace

Charsmap::Charsmap(const JsonField& field) {
  const std::string bytes = decode_base64(field);
  const size_t count = bytes.size() < 4 ? 0 : read_little_endian(bytes, 0) / 4;
  if (count == 0) field.fail("the map is empty");
  if (4 + 4 * count > bytes.size()) field.fail("the map ends inside its trie");
  units_.resize(count);
  for (size_t i = 0; i < count; ++i) units_[i] = read_little_endian(bytes, 4 + 4 * i);
  replacements_ = bytes.substr(4 + 4 * count);
  check_replacements(field);
}

void Charsmap::check_replacements(const JsonField& field) const {
  if (valid_utf8_prefix(replacements_) != replacements_.size()) {
    field.fail("the replacements are not UTF-8");
  }
  size_t length = 0;
  for (const char byte : replacements_) {
    length = byte == 0 ? 0 : length + 1;
    if (length > kMaxReplacementBytes) {
      field.fail("a replacement is over " + std::to_string(kMaxReplacementBytes) + " bytes long");
    }
  }
  for (size_t node = 0; node < units_.size(); ++node) {
    if ((units_[node] & (kLeaf | kEndsKey)) != kEndsKey) continue;
    const size_t leaf = children(node);
    const size_t start = leaf < units_.size() ? units_[leaf] & ~kLeaf : SIZE_MAX;
    if (start > replacements_.size() || is_continuation(replacements_[start])) {
      field.fail("node " + std::to_string(node) + " of the trie leads to no replacement");
    }
  }
}

size_t Charsmap::children(size_t node) const {
  const size_t offset = units_[node] >> kOffsetShift;
  return node ^ ((units_[node] & kFarOffset) != 0 ? offset << 8 : offset);
}

Charsmap::Match Charsmap::match(std::string_view text) const {
  size_t node = 0;
  for (const char byte : text) {
    const auto label = static_cast<uint8_t>(byte);
    node = children(node) ^ label;
    if (label == 0 || node >= units_.size() || (units_[node] & (kLeaf | kLabel)) != label)
      return {};
    if ((units_[node] & kEndsKey) != 0) {
      return {replacements_.c_str() + (units_[children(node)] & ~kLeaf), true};
    }
  }
  return {.replacement = {}, .meets_key = true};
}

}  // namespace hotops::tokenizer
