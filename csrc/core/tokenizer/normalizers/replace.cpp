#include <array>
#include <bit>
#include <cstring>
#include <string>

#include "core/tokenizer/loader/json_field.h"
#include "core/tokenizer/normalizers/blocks.h"
#include "core/tokenizer/normalizers/steps.h"
#include "core/tokenizer/regex/pattern.h"

namespace hotops::tokenizer {
namespace {

constexpr size_t kShortContent = 8;

// A fast path for replacing one byte. SentencePiece models replace spaces, which are too frequent
// to search for one by one.
void replace_byte(Rewriter& rewriter, char byte, std::string_view content) {
  const std::string_view text = rewriter.input();
  if (text.find(byte) == std::string_view::npos) return;
  std::array<char, kShortContent> padded{};
  content.copy(padded.data(), padded.size());
  Buffer<char>& output = rewriter.output();
  for_each_block(text, [&output, byte, padded, length = content.size()](const Block& block) {
    char* out = output.make_room(Block::kSize * (kShortContent + 1));
    size_t copied = 0;
    const auto copy_to = [&](size_t end) {
      std::memcpy(out, block.bytes + copied, Block::kSize);
      out += end - copied;
    };
    for (uint64_t bits = block.where([=](char each) { return each == byte; }); bits != 0;
         bits &= bits - 1) {
      const size_t at = std::countr_zero(bits);
      copy_to(at);
      std::memcpy(out, padded.data(), kShortContent);
      out += length;
      copied = at + 1;
    }
    copy_to(block.size);
    output.commit(out);
    return true;
  });
  rewriter.drop_to(text.size());
}

}  // namespace

Normalizer read_replace(const JsonField& field) {
  const std::string& content = field["content"].string();
  // The content has the origin of the match's last character.
  Normalizer replace = [pattern = read_pattern(field["pattern"]), content](Rewriter& rewriter) {
    pattern->for_each_match(rewriter.input(), [&](Span match) {
      rewriter.keep_to(match.begin);
      rewriter.drop_to(match.end);
      rewriter.insert(content);
    });
  };

  const JsonField literal = field["pattern"]["String"];
  if (literal.is_null() || literal.string().size() != 1 || content.size() > kShortContent) {
    return replace;
  }
  return [replace, byte = literal.string()[0], content](Rewriter& rewriter) {
    rewriter.tracks_origins() ? replace(rewriter) : replace_byte(rewriter, byte, content);
  };
}

}  // namespace hotops::tokenizer
