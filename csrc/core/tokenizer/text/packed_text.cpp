#include "core/tokenizer/text/packed_text.h"

#include <numeric>

#include "core/common/parallel_for.h"
#include "core/common/simd.h"

namespace hotops::tokenizer {
namespace {

// In bytes or code points. A piece and its UTF-8 stay in the CPU's cache.
constexpr size_t kPieceLength = 32 << 10;
static_assert(4 * kPieceLength <= TextPacker::kMaxPartBytes);

size_t utf8_size(std::string_view bytes) { return bytes.size(); }

template <class Code>
size_t utf8_size(std::span<const Code> codes) {
  uint32_t extra = 0;
  vectorized([&] {
    uint32_t sum = 0;
    for (const uint32_t code : codes) {
      // Sign bits, because the compiler turns comparisons into branches and then can't vectorize.
      sum += ((0x7F - code) >> 31) + ((0x7FF - code) >> 31) + ((0xFFFF - code) >> 31);
    }
    extra = sum;
  });
  return codes.size() + extra;
}

Text piece_of(const Text& text, size_t begin) {
  const size_t count = std::min(kPieceLength, length(text) - begin);
  return std::visit(
      [&]<class Items>(Items items) -> Text { return Items(items.data() + begin, count); }, text);
}

}  // namespace

void check_offsets(std::span<const int64_t> offsets, size_t bytes) {
  if (offsets.empty()) {
    throw std::invalid_argument(
        "tokenize: expected one more offset than texts, but offsets is empty");
  }
  int64_t before = 0;
  for (size_t i = 0; i < offsets.size(); before = offsets[i++]) {
    if (offsets[i] >= before && offsets[i] <= static_cast<int64_t>(bytes)) continue;
    throw std::invalid_argument("tokenize: expected offsets[" + std::to_string(i) + "] between " +
                                std::to_string(before) + " and " + std::to_string(bytes) +
                                ", but got " + std::to_string(offsets[i]));
  }
}

std::vector<Text> slice_texts(std::string_view bytes, std::span<const int64_t> offsets) {
  check_offsets(offsets, bytes.size());
  std::vector<Text> texts;
  texts.reserve(offsets.size() - 1);
  for (size_t i = 1; i < offsets.size(); ++i) {
    texts.emplace_back(bytes.substr(offsets[i - 1], offsets[i] - offsets[i - 1]));
  }
  return texts;
}

TextPacker::TextPacker(std::span<const Text> texts, int threads) : texts_(texts) {
  // The offsets count pieces at first.
  offsets_.reserve(texts.size() + 1);
  pieces_.reserve(texts.size());
  size_t total_length = 0;
  for (const Text& text : texts) {
    offsets_.push_back(std::ssize(pieces_));
    for (size_t at = 0; at < length(text); at += kPieceLength)
      pieces_.push_back(piece_of(text, at));
    total_length += length(text);
  }
  offsets_.push_back(std::ssize(pieces_));

  piece_starts_.resize(pieces_.size() + 1);
  const int64_t tasks = static_cast<int64_t>(total_length) / kMaxPartBytes + 1;
  parallel_for(std::ssize(pieces_), std::ssize(pieces_) / tasks + 1, threads,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   piece_starts_[i + 1] = static_cast<int64_t>(
                       std::visit([](auto items) { return utf8_size(items); }, pieces_[i]));
                 }
               });
  std::partial_sum(piece_starts_.begin(), piece_starts_.end(), piece_starts_.begin());
  for (int64_t& offset : offsets_) offset = piece_starts_[offset];

  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (i == 0 || piece_starts_[i + 1] - piece_starts_[first_pieces_.back()] > kMaxPartBytes) {
      first_pieces_.push_back(i);
    }
  }
  first_pieces_.push_back(pieces_.size());
}

void TextPacker::write(int64_t part, char* out) const {
  Buffer<char> storage;
  try {
    for (size_t i = first_pieces_[part]; i < first_pieces_[part + 1]; ++i) {
      const auto* bytes = std::get_if<std::string_view>(&pieces_[i]);
      const std::string_view utf8 = bytes != nullptr ? *bytes : checked_utf8(pieces_[i], storage);
      out += utf8.copy(out, utf8.size());
    }
  } catch (const std::invalid_argument&) {
    for (size_t i = 0; i < texts_.size(); ++i) {
      naming_the_text(i, [&] { checked_utf8(texts_[i], storage); });
    }
    throw;
  }
}

}  // namespace hotops::tokenizer
