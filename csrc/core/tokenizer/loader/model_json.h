#pragma once

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/models/models.h"

namespace hotops::tokenizer {

// Tables are indexed by id, so this limits how much memory a small file can make us allocate.
inline constexpr size_t kMaxUnusedIds = 1 << 20;

// A list of strings stored in one buffer.
class StringList {
 public:
  void push_back(std::string_view text) { ends_.push_back(bytes_.append(text).size()); }
  size_t size() const { return ends_.size() - 1; }

  std::string_view operator[](size_t i) const { return joined(i, 1); }
  std::string_view joined(size_t first, size_t count) const {
    return {bytes_.data() + ends_[first], ends_[first + count] - ends_[first]};
  }

 private:
  std::string bytes_;
  std::vector<size_t> ends_{0};
};

// Collects a model's vocabulary and merges as they are parsed, and then builds it.
class ModelReader {
 public:
  void add_token(const std::string* key, const JsonField::Json& element);
  void add_merge(const std::string* key, const JsonField::Json& element);

  size_t token_count() const { return tokens_.size(); }
  SharedVocabulary vocabulary(const JsonField& model) const;
  std::unique_ptr<const Model> model(const JsonField& model, SharedVocabulary vocabulary);

 private:
  std::vector<Merge> merges(const Vocabulary& vocabulary, size_t prefix_length) const;

  StringList tokens_;
  std::vector<uint64_t> ids_;
  std::vector<double> scores_;
  StringList merge_halves_;
  size_t merge_elements_ = 0;
};

}  // namespace hotops::tokenizer
