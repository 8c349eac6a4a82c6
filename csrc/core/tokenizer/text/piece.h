// The text that pipeline stages pass to each other, and the Rewriter with which a stage edits it.
//
// To report token offsets, each byte carries its origin: the span of the caller's text that it came
// from. Hugging Face's tokenizers calls these alignments.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/tokenizer/buffer.h"
#include "core/tokenizer/unicode/utf8.h"

namespace hotops::tokenizer {

struct Span {
  size_t begin;
  size_t end;
};

// A part of the caller's text, possibly normalized. Always valid UTF-8.
struct Piece {
  std::string_view text;
  // One origin for each byte of `text`. Null unless offsets are needed.
  const Span* origins = nullptr;
  // Whether the piece is at the start of the caller's text. Used when there are no origins.
  bool is_first = false;

  Piece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), origins == nullptr ? nullptr : origins + begin,
            is_first && begin == 0};
  }

  bool starts_the_text() const { return origins == nullptr ? is_first : origins[0].begin == 0; }
};

struct PieceStorage {
  Buffer<char> text;
  Buffer<Span> origins;
};

// Edits a piece from left to right and keeps its origins in step. Nothing is copied until the first
// edit, so a stage that changes nothing costs only its scan.
class Rewriter {
 public:
  Rewriter(const Piece& input, PieceStorage& storage) : input_(input), storage_(storage) {}

  std::string_view input() const { return input_.text; }
  size_t position() const { return position_; }
  bool tracks_origins() const { return input_.origins != nullptr; }

  // Advance to `end`, a character boundary, keeping or deleting the input up to there.
  void keep_to(size_t end) { position_ = end; }
  void drop_to(size_t end) {
    flush();
    position_ = flushed_ = end;
  }

  // Replaces the next character with `text`, which inherits its origin.
  void replace(std::string_view text) {
    const size_t at = position_;
    drop_to(at + utf8_length(input_.text[at]));
    write(text, at);
  }

  // Inserts `text` with the origin of the previous character, whether that was kept or dropped.
  void insert(std::string_view text) {
    flush();
    write(text, position_ - 1);
  }

  // Inserts `text` with the origin of the next character, and doesn't consume that character.
  void prepend(std::string_view text) {
    flush();
    write(text, position_);
  }

  // Inserts `text` with the origin of the input character at byte `source`.
  void insert_from(size_t source, std::string_view text) {
    flush();
    write(text, source);
  }

  // For bulk writes when origins aren't tracked: append here, then drop_to() the replaced input.
  Buffer<char>& output() {
    flush();
    return storage_.text;
  }

  // Keeps the remaining input. Returns the input if nothing changed, or else a view of the storage.
  Piece finish() {
    if (!changed_) return input_;
    position_ = input_.text.size();
    flush();
    return {{storage_.text.data(), storage_.text.size()},
            tracks_origins() ? storage_.origins.data() : nullptr,
            input_.is_first};
  }

 private:
  void flush() {
    if (!std::exchange(changed_, true)) {
      storage_.text.clear();
      storage_.origins.clear();
      storage_.text.make_room(input_.text.size() + 1);
    }
    if (flushed_ == position_) return;
    const size_t length = position_ - flushed_;
    storage_.text.append({input_.text.data() + flushed_, length});
    if (tracks_origins()) storage_.origins.append({input_.origins + flushed_, length});
    flushed_ = position_;
  }

  // A `source` of -1 gives an empty origin at the start of the piece.
  void write(std::string_view text, size_t source) {
    storage_.text.append(text);
    if (!tracks_origins()) return;
    const size_t start = input_.origins[0].begin;
    const Span origin = source < input_.text.size() ? input_.origins[source] : Span{start, start};
    storage_.origins.commit(
        std::fill_n(storage_.origins.make_room(text.size()), text.size(), origin));
  }

  Piece input_;
  PieceStorage& storage_;
  size_t position_ = 0;
  size_t flushed_ = 0;
  bool changed_ = false;
};

}  // namespace hotops::tokenizer
