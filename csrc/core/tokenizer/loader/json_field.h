#pragma once

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {

// A JSON value with its path, such as model.merges[7], for error messages. A missing member reads
// as null.
class JsonField {
 public:
  using Json = nlohmann::json;

  explicit JsonField(const Json& value, std::string path = "")
      : value_(value), path_(std::move(path)) {}

  const Json& json() const { return value_; }
  bool is_null() const { return value_.is_null(); }

  JsonField operator[](const std::string& key) const {
    static const Json null;
    const auto member = object().find(key);
    return JsonField(member == object().end() ? null : member->second,
                     path_.empty() ? key : path_ + "." + key);
  }
  JsonField operator[](size_t index) const {
    return JsonField(array().at(index), path_ + "[" + std::to_string(index) + "]");
  }

  const Json::object_t& object() const { return as<Json::object_t>("an object"); }
  const Json::array_t& array() const { return as<Json::array_t>("a list"); }
  const std::string& string() const { return as<std::string>("a string"); }
  uint64_t natural() const { return as<Json::number_unsigned_t>("a whole number of 0 or more"); }
  bool flag() const { return as<bool>("true or false"); }
  bool flag(bool if_absent) const { return is_null() ? if_absent : flag(); }

  const std::string& character() const {
    const std::string& text = string();
    if (text.empty() || utf8_length(text[0]) != text.size()) {
      fail("expected one character, got \"" + text + "\"");
    }
    return text;
  }

  // Flattens a pipeline component. A Sequence gives the components in its list `member`, null gives
  // none, and any other component gives itself.
  std::vector<JsonField> components(const std::string& member, int depth = 0) const {
    constexpr int kMaxSequenceDepth = 16;
    if (is_null() && depth == 0) return {};
    if ((*this)["type"].json() != "Sequence") return {*this};
    if (depth == kMaxSequenceDepth) fail("sequences are nested too deeply");
    std::vector<JsonField> all;
    const JsonField list = (*this)[member];
    for (size_t i = 0; i < list.array().size(); ++i) {
      for (const JsonField& each : list[i].components(member, depth + 1)) all.push_back(each);
    }
    return all;
  }

  [[noreturn]] void fail(const std::string& problem) const {
    throw std::invalid_argument((path_.empty() ? "the top level" : path_) + ": " + problem);
  }

  // Throws "... is not supported", naming the component's type or the option's value.
  [[noreturn]] void unsupported() const {
    const Json& name = value_.contains("type") ? value_["type"] : value_;
    fail((name.is_string() ? name.get<std::string>() : describe(name)) + " is not supported");
  }

 private:
  static std::string describe(const Json& value) {
    if (value.is_structured()) return value.is_array() ? "a list" : "an object";
    return value.dump();
  }

  template <class Type>
  const Type& as(const char* expected) const {
    const Type* typed = value_.get_ptr<const Type*>();
    if (typed == nullptr) fail(std::string("expected ") + expected + ", got " + describe(value_));
    return *typed;
  }

  const Json& value_;
  std::string path_;
};

}  // namespace hotops::tokenizer
