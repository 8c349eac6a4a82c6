#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/common/function_ref.h"
#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

using NextStage = FunctionRef<void(const Piece&)>;

struct StepScratch {
  PieceStorage storage;
  Buffer<uint64_t> word_starts;
};

// One step of pre-tokenization. A file's ByteLevel or Metaspace is several.
struct PreTokenizer {
  // Hands the parts of a piece on, in order. Neither it nor they are ever empty.
  std::function<void(const Piece& piece, StepScratch& scratch, NextStage next)> run;

  // If set, `run` on each of this splitter's words gives what `run` on the whole piece gives.
  SharedSplitter splitter{};
  // Whether `run` does no more than the splitter.
  bool splitter_is_all = false;
  // Whether this is the step that spells each byte in GPT-2's alphabet.
  bool spells_bytes = false;
  // If set, all that the step does is to write this character for each space.
  std::string space_marker{};
  // Whether it asks Piece::starts_the_text().
  bool looks_at_start = false;
};

class JsonField;
// A null field gives no steps.
std::vector<PreTokenizer> read_pre_tokenizers(const JsonField& field);

}  // namespace hotops::tokenizer
