// Batches of texts as one array of UTF-8 and the offsets into it.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/tokenizer/text/text.h"

namespace hotops::tokenizer {

// Runs `call`, and puts the text's index before the message of any std::invalid_argument.
template <class Call>
void naming_the_text(size_t index, const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("text " + std::to_string(index) + ": " + error.what());
  }
}

// These two throw std::invalid_argument unless the offsets ascend and stay inside the bytes.
void check_offsets(std::span<const int64_t> offsets, size_t bytes);
std::vector<Text> slice_texts(std::string_view bytes, std::span<const int64_t> offsets);

// Writes texts end to end as UTF-8, in parts that any thread can write. It borrows the texts.
class TextPacker {
 public:
  static constexpr int64_t kMaxPartBytes = 2 << 20;

  TextPacker(std::span<const Text> texts, int threads);

  const std::vector<int64_t>& offsets() const { return offsets_; }
  int64_t parts() const { return std::ssize(first_pieces_) - 1; }
  // In bytes. The start of part parts() is the end of the last.
  int64_t start_of(int64_t part) const { return piece_starts_[first_pieces_[part]]; }

  // Copies bytes without checking them. For a surrogate it throws the error of the batch's first
  // bad text.
  void write(int64_t part, char* out) const;

 private:
  std::span<const Text> texts_;
  std::vector<int64_t> offsets_;
  std::vector<Text> pieces_;  // The texts, with the long ones cut up.
  std::vector<int64_t> piece_starts_;
  std::vector<size_t> first_pieces_;  // Of each part.
};

}  // namespace hotops::tokenizer
