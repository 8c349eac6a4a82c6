#include "core/tokenizer/pre_tokenizers/replace_steps.h"

#include <array>
#include <cstring>

#include "core/tokenizer/text/byte_level.h"
#include "core/tokenizer/unicode/properties.h"

namespace hotops::tokenizer::pre_tokenizers {
namespace {

// What each byte is rewritten to. The entries are padded so that the loop needn't branch.
class ByteMap {
 public:
  static constexpr size_t kWidest = 4;

  explicit ByteMap(const auto& spelling_of) {
    for (size_t byte = 0; byte < lengths_.size(); ++byte) {
      const std::string spelling = spelling_of(static_cast<char>(byte));
      lengths_[byte] = spelling.copy(spellings_[byte].data(), kWidest);
    }
  }

  char* write(std::string_view bytes, char* out) const {
    for (const uint8_t byte : bytes) {
      const size_t length = lengths_[byte];
      std::memcpy(out, spellings_[byte].data(), kWidest);
      out += length;
    }
    return out;
  }

  // Rewrites the whole input. Each character's replacement inherits its origin.
  void apply(Rewriter& rewriter) const {
    const std::string_view text = rewriter.input();
    if (rewriter.tracks_origins()) {
      std::array<char, 4 * kWidest> spelling{};
      for (size_t at = 0; at < text.size(); at = rewriter.position()) {
        const std::string_view character = text.substr(at, utf8_length(text[at]));
        rewriter.replace({spelling.data(), write(character, spelling.data())});
      }
      return;
    }
    // Work in blocks, or a long text would reserve several times the memory that it needs.
    constexpr size_t kBlock = 4096;
    Buffer<char>& output = rewriter.output();
    for (size_t at = 0; at < text.size(); at += kBlock) {
      const std::string_view block = text.substr(at, kBlock);
      output.commit(write(block, output.make_room(block.size() * kWidest)));
    }
    rewriter.drop_to(text.size());
  }

 private:
  std::array<std::array<char, kWidest>, 256> spellings_{};
  std::array<uint8_t, 256> lengths_{};
};

bool gets_marker(const Piece& piece, Prepend prepend) {
  if (prepend == Prepend::kAtTextStart) return piece.starts_the_text();
  return prepend == Prepend::kAlways || (prepend == Prepend::kFirstPiece && piece.is_first);
}

}  // namespace

PreTokenizer map_to_byte_level() {
  const auto run = [map = ByteMap(byte_level_char)](const Piece& piece, StepScratch& scratch,
                                                    NextStage next) {
    Rewriter rewriter(piece, scratch.storage);
    map.apply(rewriter);
    next(rewriter.finish());
  };
  return {.run = run, .is_byte_level = true};
}

PreTokenizer prefix_marker(std::string marker, Prepend prepend) {
  const auto run = [marker = std::move(marker), prepend](const Piece& piece, StepScratch& scratch,
                                                         NextStage next) {
    const bool has_marker = piece.text[0] == ' ' || piece.text.starts_with(marker);
    Rewriter rewriter(piece, scratch.storage);
    if (!has_marker && gets_marker(piece, prepend)) rewriter.prepend(marker);
    next(rewriter.finish());
  };
  return {.run = run, .depends_on_text_start = prepend == Prepend::kAtTextStart};
}

PreTokenizer mark_words(std::string marker, Prepend prepend) {
  return {[marker = std::move(marker), prepend, &spaces = properties::spaces()](
              const Piece& piece, StepScratch& scratch, NextStage next) {
    const std::string_view text = piece.text;
    Rewriter rewriter(piece, scratch.storage);
    bool needs_marker = gets_marker(piece, prepend);
    bool has_word = false;
    for (size_t end = 0; end < text.size();) {
      const size_t begin = end;
      if (spaces.contains(read_utf8(text, end))) {
        rewriter.drop_to(end);
        needs_marker |= has_word;
        continue;
      }
      if (needs_marker && !text.substr(begin).starts_with(marker)) rewriter.prepend(marker);
      rewriter.keep_to(end);
      needs_marker = false;
      has_word = true;
    }
    if (has_word) next(rewriter.finish());
  }};
}

PreTokenizer mark_spaces(std::string marker) {
  const ByteMap map([&](char byte) { return byte == ' ' ? marker : std::string(1, byte); });
  const auto run = [map](const Piece& piece, StepScratch& scratch, NextStage next) {
    Rewriter rewriter(piece, scratch.storage);
    if (piece.text.find(' ') != std::string_view::npos) map.apply(rewriter);
    next(rewriter.finish());
  };
  return {.run = run, .space_marker = std::move(marker)};
}

}  // namespace hotops::tokenizer::pre_tokenizers
