#include "core/tokenizer/loader/json_stream.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace hotops::tokenizer {
namespace {

using Json = JsonField::Json;

constexpr size_t kMaxNesting = 128;

// Hugging Face's tokenizers parses a number as its digits times a power of ten, rounding twice. The
// result is often not the nearest double, and the difference decides ties in Unigram.
double parse_like_tokenizers(std::string_view literal, double nearest) {
  uint64_t digits = 0;
  int64_t exponent = 0;
  bool in_fraction = false;
  bool is_full = false;
  size_t i = literal[0] == '-' ? 1 : 0;
  for (; i < literal.size() && literal[i] != 'e' && literal[i] != 'E'; ++i) {
    const auto digit = static_cast<unsigned>(literal[i] - '0');
    if (digit > 9) {
      in_fraction = true;
      continue;
    }
    is_full |= digits > (UINT64_MAX - digit) / 10;
    if (!is_full) digits = 10 * digits + digit;
    exponent += (is_full ? 1 : 0) - (in_fraction ? 1 : 0);
  }
  if (i < literal.size()) {
    int written = 0;
    const char* begin = &literal[i + (literal[i + 1] == '+' ? 2 : 1)];
    if (std::from_chars(begin, literal.end(), written).ec != std::errc()) return nearest;
    exponent += written;
  }
  constexpr int kMaxExponent = 308;
  if (std::abs(exponent) > 2 * kMaxExponent || exponent > kMaxExponent) return nearest;
  auto whole = static_cast<double>(digits);
  if (exponent < -kMaxExponent) {
    whole /= 1e308;
    exponent += kMaxExponent;
  }
  const double power = std::strtod(("1e" + std::to_string(std::abs(exponent))).c_str(), nullptr);
  const double magnitude = exponent < 0 ? whole / power : whole * power;
  return literal[0] == '-' ? -magnitude : magnitude;
}

// A handler for nlohmann/json's SAX interface.
class Builder {
 public:
  Builder(ElementSink vocab, ElementSink merges) : vocab_(vocab), merges_(merges) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& literal) {
    return add(parse_like_tokenizers(literal, value));
  }
  bool binary(const Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Json::value_t::object); }
  bool start_array(size_t /*size*/) { return open(Json::value_t::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool string(const std::string& value) { return add(value); }

  bool key(const std::string& name) {
    // Elements sent to a sink can't be recalled, so a duplicate key can't override them.
    const bool is_in_model = open_.size() == 2 && open_[0].key == "model";
    const bool is_streamed =
        is_in_model ? name == "vocab" || name == "merges" : open_.size() == 1 && name == "model";
    if (is_streamed && open_.back().container.contains(name)) {
      throw std::invalid_argument((is_in_model ? "model." + name : name) + ": it appears twice");
    }
    open_.back().key = name;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    const std::string message = error.what();  // It starts with a code in brackets.
    throw std::invalid_argument("invalid JSON:" +
                                replace_invalid_utf8(message.substr(message.find(']') + 1)));
  }

 private:
  struct Open {
    Json container;
    std::string key{};
    const ElementSink* sink = nullptr;
  };

  bool open(Json::value_t kind) {
    if (open_.size() == kMaxNesting) {
      throw std::invalid_argument("the JSON is nested too deeply");
    }
    const ElementSink* sink = nullptr;
    if (open_.size() == 2 && open_[0].key == "model") {
      sink = open_[1].key == "vocab" ? &vocab_ : open_[1].key == "merges" ? &merges_ : nullptr;
    }
    open_.push_back({Json(kind), {}, sink});
    if (kind == Json::value_t::array) open_.back().container.get_ref<Json::array_t&>().reserve(2);
    return true;
  }

  bool close() {
    Json container = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(container));
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
      return true;
    }
    auto& [container, key, sink] = open_.back();
    if (sink != nullptr) {
      (*sink)(container.is_object() ? &key : nullptr, value);
      // Saves an allocation: nlohmann's destructor moves a list's elements to a new vector.
      if (value.is_array()) value.get_ref<Json::array_t&>().clear();
    } else if (container.is_object()) {
      container[key] = std::move(value);
    } else {
      container.push_back(std::move(value));
    }
    return true;
  }

  ElementSink vocab_;
  ElementSink merges_;
  std::vector<Open> open_;
  Json root_;
};

}  // namespace

Json parse_streaming(std::string_view text, ElementSink vocab, ElementSink merges) {
  Builder builder(vocab, merges);
  Json::sax_parse(text, &builder);
  return builder.take();
}

}  // namespace hotops::tokenizer
