#include "core/tokenizer/pre_tokenizers/split_steps.h"

#include <bit>

#include "core/tokenizer/unicode/format2.h"
#include "core/tokenizer/unicode/properties.h"

namespace hotops::tokenizer::pre_tokenizers {
namespace {

// Receives a piece's matches in order, and emits the parts that the Behavior calls for. A stretch
// is a match or the gap between two matches. Empty matches count as stretches, but empty gaps
// don't.
class DelimiterSplitter {
 public:
  DelimiterSplitter(const Piece& piece, Behavior behavior, bool invert, NextStage next)
      : piece_(piece), behavior_(behavior), invert_(invert), next_(next) {}

  void add_match(Span match) {
    if (match.begin > part_.end) add_stretch(match.begin, invert_);
    add_stretch(match.end, !invert_);
  }

  void finish() {
    if (piece_.text.size() > part_.end) add_stretch(piece_.text.size(), invert_);
    end_part();
  }

 private:
  void add_stretch(size_t end, bool is_delimiter) {
    if (!continues_part(is_delimiter)) end_part();
    part_.end = end;
    after_delimiter_ = is_delimiter;
  }

  bool continues_part(bool is_delimiter) const {
    switch (behavior_) {
      case Behavior::kMergedWithPrevious:
        return is_delimiter && !after_delimiter_;
      case Behavior::kMergedWithNext:
        return after_delimiter_ && !is_delimiter;
      case Behavior::kContiguous:
        return is_delimiter == after_delimiter_;
      default:
        return false;
    }
  }

  void end_part() {
    const bool is_removed = behavior_ == Behavior::kRemoved && after_delimiter_;
    if (part_.begin < part_.end && !is_removed) next_(piece_.slice(part_.begin, part_.end));
    part_.begin = part_.end;
  }

  const Piece& piece_;
  Behavior behavior_;
  bool invert_;
  NextStage next_;
  Span part_{0, 0};
  bool after_delimiter_ = false;
};

// Each character for which `is_delimiter` is true is a separate match.
PreTokenizer by_characters(Behavior behavior, auto is_delimiter) {
  return {[=](const Piece& piece, StepScratch&, NextStage next) {
    const std::string_view text = piece.text;
    DelimiterSplitter splitter(piece, behavior, false, next);
    for (size_t end = 0; end < text.size();) {
      const size_t begin = end;
      if (is_delimiter(read_utf8(text, end))) splitter.add_match({begin, end});
    }
    splitter.finish();
  }};
}

PreTokenizer by_members(Behavior behavior, const properties::CodeBitmap& members) {
  return by_characters(behavior, [&members](char32_t code) { return members.contains(code); });
}

const properties::CodeBitmap& punctuation_of(Format format) {
  return format == Format::kVersion2 ? format2::punctuation_marks()
                                     : properties::punctuation_marks();
}

enum class Kind { kSpace, kWord, kSymbol, kAlone };

// Emits each run of characters of one Kind, and drops the spaces.
PreTokenizer by_kinds(const SharedSplitter& splitter, auto kind_of_visible) {
  const auto run = [kind_of_visible, &spaces = properties::spaces()](const Piece& piece,
                                                                     StepScratch&, NextStage next) {
    const std::string_view text = piece.text;
    size_t part_begin = 0;
    Kind part_kind = Kind::kSpace;
    for (size_t end = 0; end < text.size();) {
      const size_t begin = end;
      const char32_t code = read_utf8(text, end);
      const Kind kind = spaces.contains(code) ? Kind::kSpace : kind_of_visible(code);
      if (kind == part_kind && kind != Kind::kAlone) continue;
      if (part_kind != Kind::kSpace) next(piece.slice(part_begin, begin));
      part_begin = begin;
      part_kind = kind;
    }
    if (part_kind != Kind::kSpace) next(piece.slice(part_begin, text.size()));
  };
  return {.run = run, .splitter = splitter};
}

}  // namespace

PreTokenizer by_pattern(std::shared_ptr<const Pattern> pattern, Behavior behavior, bool invert) {
  return {[=, pattern = std::move(pattern)](const Piece& piece, StepScratch&, NextStage next) {
    DelimiterSplitter splitter(piece, behavior, invert, next);
    pattern->for_each_match(piece.text, [&](Span match) { splitter.add_match(match); });
    splitter.finish();
  }};
}

PreTokenizer by_splitter(const SharedSplitter& splitter) {
  const auto run = [splitter](const Piece& piece, StepScratch& scratch, NextStage next) {
    const WordStarts starts = cleared_starts(scratch.word_starts, piece.text.size());
    splitter->split(piece.text, starts);
    starts[0] &= ~uint64_t{1};
    mark(starts, piece.text.size());
    size_t begin = 0;
    for (size_t block = 0; block < starts.size(); ++block) {
      for (uint64_t bits = starts[block]; bits != 0; bits &= bits - 1) {
        const size_t end = block * kBlockBytes + std::countr_zero(bits);
        next(piece.slice(begin, end));
        begin = end;
      }
    }
  };
  return {.run = run, .splitter = splitter, .only_splits = true};
}

PreTokenizer by_delimiter(char32_t delimiter) {
  return by_characters(Behavior::kRemoved, [=](char32_t code) { return code == delimiter; });
}

PreTokenizer by_punctuation(Behavior behavior, Format format) {
  // For the other behaviors, `tokenizers` 1.x has kept its old table.
  const bool is_plain = behavior == Behavior::kIsolated || behavior == Behavior::kRemoved;
  return by_members(behavior, punctuation_of(is_plain ? format : Format::kVersion1));
}

PreTokenizer by_digits(bool individually, Format format) {
  return by_members(individually ? Behavior::kIsolated : Behavior::kContiguous,
                    format == Format::kVersion2 ? format2::numerals() : properties::numerals());
}

PreTokenizer by_scripts() {
  using properties::kAnyScript;
  return {[scripts = properties::scripts()](const Piece& piece, StepScratch&, NextStage next) {
    const std::string_view text = piece.text;
    size_t part_begin = 0;
    uint8_t part_script = kAnyScript;
    // What comes before the first character with a script is dropped, as in `tokenizers`.
    for (size_t end = 0; end < text.size();) {
      const size_t begin = end;
      const char32_t code = read_utf8(text, end);
      const uint8_t script = code < scripts.size() ? scripts[code] : kAnyScript;
      if (script == kAnyScript || script == part_script) continue;
      if (part_script != kAnyScript) next(piece.slice(part_begin, begin));
      part_begin = begin;
      part_script = script;
    }
    if (part_script != kAnyScript) next(piece.slice(part_begin, text.size()));
  }};
}

PreTokenizer by_length(size_t characters) {
  return {[characters](const Piece& piece, StepScratch&, NextStage next) {
    const std::string_view text = piece.text;
    for (size_t end = 0; end < text.size();) {
      const size_t begin = end;
      for (size_t i = 0; i < characters && end < text.size(); ++i) end += utf8_length(text[end]);
      next(piece.slice(begin, end));
    }
  }};
}

PreTokenizer by_spaces() {
  return by_kinds(splitters::before_spaces(false), [](char32_t) { return Kind::kWord; });
}

PreTokenizer by_spaces_and_word_edges() {
  return by_kinds(splitters::before_spaces(false),
                  [&words = properties::word_characters()](char32_t code) {
                    return words.contains(code) ? Kind::kWord : Kind::kSymbol;
                  });
}

PreTokenizer by_spaces_and_punctuation(Format format) {
  return by_kinds(splitters::before_spaces(true), [&marks = punctuation_of(format)](char32_t code) {
    return marks.contains(code) ? Kind::kAlone : Kind::kWord;
  });
}

}  // namespace hotops::tokenizer::pre_tokenizers
