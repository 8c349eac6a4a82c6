#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/common/function_ref.h"
#include "core/tokenizer/format.h"
#include "core/tokenizer/splitters/splitter.h"
#include "core/tokenizer/text/piece.h"

namespace hotops::tokenizer {

using NextStage = FunctionRef<void(const Piece&)>;

struct StepScratch {
  PieceStorage storage;
  Buffer<uint64_t> word_starts;
};

// One step of pre-tokenization. A ByteLevel or Metaspace component becomes up to three steps.
struct PreTokenizer {
  // Calls `next` on each resulting piece, in order. Input and output pieces are never empty.
  std::function<void(const Piece& piece, StepScratch& scratch, NextStage next)> run;

  // If set, running the step on each of this splitter's words gives the same as running it on the
  // whole piece, so the word cache can sit in between.
  SharedSplitter splitter{};
  // Whether `run` does no more than the splitter.
  bool only_splits = false;
  // Whether this step maps bytes to the ByteLevel alphabet.
  bool is_byte_level = false;
  // If not empty, the step only replaces each space with this character.
  std::string space_marker{};
  // Whether it calls Piece::starts_the_text().
  bool depends_on_text_start = false;
};

class JsonField;
// Reads all between the normalizer and the model. Beside the member pre_tokenizer, format 2.0 has a
// piece_normalizer before it, and the model's byte_level after it.
std::vector<PreTokenizer> read_pre_tokenizers(const JsonField& root, Format format);

}  // namespace hotops::tokenizer
