// Text on its way through the pipeline, and how a stage rewrites it without losing its origin.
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

// Valid UTF-8 that came from some part of the caller's text.
struct Piece {
  std::string_view text;
  // For each byte, the bytes of the caller's text that it came from. Null unless offsets are
  // wanted.
  const Span* origins = nullptr;
  // Without origins: whether nothing was cut off before it.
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

// Walks a piece from left to right and writes its replacement. It copies nothing until the first
// change, so a stage that only keeps costs no more than its scan.
class Rewriter {
 public:
  Rewriter(const Piece& input, PieceStorage& storage) : input_(input), storage_(storage) {}

  std::string_view input() const { return input_.text; }
  size_t position() const { return position_; }
  bool tracks_origins() const { return input_.origins != nullptr; }

  // These two pass over whole characters of the input.
  void keep_to(size_t end) { position_ = end; }
  void drop_to(size_t end) {
    flush();
    position_ = flushed_ = end;
  }

  // Takes the place of the next character, and its origin.
  void replace(std::string_view text) {
    const size_t at = position_;
    drop_to(at + utf8_length(input_.text[at]));
    write(text, at);
  }

  // Has the origin of the character before the position, be that kept or dropped.
  void insert(std::string_view text) {
    flush();
    write(text, position_ - 1);
  }

  // Has the origin of the character at the position, which stays to be kept.
  void prepend(std::string_view text) {
    flush();
    write(text, position_);
  }

  // Has the origin of the input's character at `source`.
  void insert_from(size_t source, std::string_view text) {
    flush();
    write(text, source);
  }

  // Without origins, a stage may write in bulk: append here, then drop what that replaces.
  Buffer<char>& output() {
    flush();
    return storage_.text;
  }

  // Keeps the rest. The result is the input itself if nothing changed, or else lies in the storage.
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

  // A `source` of -1 is the empty span at the piece's start.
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
