#include "core/tokenizer/models/byte_bpe.h"

#include <cstring>

#include "core/tokenizer/byte_level.h"

namespace hotops::tokenizer::models {
namespace {

constexpr size_t kBytePairs = 1 << 16;
using ByteIds = std::array<TokenId, 256>;

size_t byte_pair(char first, char second) {
  return static_cast<uint8_t>(first) | static_cast<size_t>(static_cast<uint8_t>(second)) << 8;
}

// No token spans two bytes that are adjacent in none. In scripts that the vocabulary barely covers
// that cuts long, rare words into a few common pieces.
class UnjoinedBytes final : public Splitter {
 public:
  explicit UnjoinedBytes(const Vocabulary& raw_tokens) : cuts_(kBytePairs) {
    // Cuts go only beside characters beyond ASCII: elsewhere they cost more lookups than they save.
    for (size_t pair = 0; pair < kBytePairs; ++pair) {
      cuts_[pair] = (pair & 0x8080) != 0 && !is_continuation(static_cast<char>(pair >> 8));
    }
    raw_tokens.for_each([&](std::string_view token, TokenId /*id*/) {
      for (size_t i = 1; i < token.size(); ++i) cuts_[byte_pair(token[i - 1], token[i])] = 0;
    });
  }

  void split(std::string_view text, WordStarts starts) const override {
    constexpr size_t kGroup = sizeof(uint64_t);
    const uint8_t* can_cut = cuts_.data();
    for (size_t base = kGroup; base + kGroup <= text.size(); base += kGroup) {
      const char* bytes = text.data() + base;
      uint64_t group = 0;
      std::memcpy(&group, bytes, kGroup);
      if ((group & 0x8080808080808080) == 0) continue;
      uint64_t cuts = 0;
      for (int i = kGroup - 1; i >= 0; --i) {
        cuts = 2 * cuts + can_cut[byte_pair(bytes[i - 1], bytes[i])];
      }
      starts[base / kBlockBytes] |= cuts << base % kBlockBytes;
    }
  }

  size_t next_seam(std::string_view text, size_t /*from*/) const override { return text.size(); }

 private:
  std::vector<uint8_t> cuts_;
};

class ByteBpe final : public Model {
 public:
  ByteBpe(const Vocabulary& vocabulary, const ByteIds& byte_ids,
          std::shared_ptr<const Merger> merger, bool ignore_merges)
      : byte_ids_(byte_ids),
        merger_(std::move(merger)),
        byte_pair_ranks_(kBytePairs),
        ignore_merges_(ignore_merges) {
    vocabulary.for_each([&](std::string_view token, TokenId id) {
      if (const auto bytes = spelled_bytes(token)) raw_tokens_.add(*bytes, id);
    });
    for (size_t pair = 0; pair < kBytePairs; ++pair) {
      byte_pair_ranks_[pair] = merger_->rank_of(byte_ids_[pair % 256], byte_ids_[pair / 256]);
    }
  }

  void encode(std::string_view word, const TokenSink& sink) const override {
    if (ignore_merges_) {
      if (const auto id = raw_tokens_.id_of(word)) return sink.ids.push_back(*id);
    }
    check_word_length(word);
    TokenId* symbols = sink.ids.make_room(word.size());
    for (size_t i = 0; i < word.size(); ++i) symbols[i] = byte_ids_[static_cast<uint8_t>(word[i])];
    sink.ids.commit(merger_->merge(symbols, word.size(), sink.workspace, [&](size_t i) {
      return byte_pair_ranks_[byte_pair(word[i], word[i + 1])];
    }));
  }

  // With ignore_merges, a part of a word could be a token that merging would not have reached.
  SharedSplitter safe_cuts() const override {
    return ignore_merges_ ? nullptr : std::make_shared<UnjoinedBytes>(raw_tokens_);
  }

 private:
  ByteIds byte_ids_;
  std::shared_ptr<const Merger> merger_;
  std::vector<Merger::Rank> byte_pair_ranks_;
  Vocabulary raw_tokens_;
  bool ignore_merges_;
};

}  // namespace

std::unique_ptr<const Model> byte_bpe(const Vocabulary& vocabulary,
                                      std::shared_ptr<const Merger> merger, bool ignore_merges) {
  ByteIds byte_ids{};
  for (int byte = 0; byte < 256; ++byte) {
    const std::optional<TokenId> id = vocabulary.id_of(spell_byte(byte));
    if (!id && byte != 0xC0 && byte != 0xC1 && byte < 0xF5) return nullptr;
    byte_ids[byte] = id.value_or(0);
  }
  return std::make_unique<ByteBpe>(vocabulary, byte_ids, std::move(merger), ignore_merges);
}

}  // namespace hotops::tokenizer::models
