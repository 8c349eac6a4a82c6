#include "core/tokenizer/models/byte_bpe.h"

#include <array>

#include "core/tokenizer/byte_level.h"

namespace hotops::tokenizer::models {
namespace {

using ByteIds = std::array<TokenId, 256>;

class ByteBpe final : public Model {
 public:
  ByteBpe(const Vocabulary& vocabulary, const ByteIds& byte_ids,
          std::shared_ptr<const Merger> merger, bool ignore_merges)
      : byte_ids_(byte_ids), merger_(std::move(merger)), ignore_merges_(ignore_merges) {
    vocabulary.for_each([&](std::string_view token, TokenId id) {
      if (const auto bytes = spelled_bytes(token)) raw_tokens_.add(*bytes, id);
    });
  }

  void encode(std::string_view word, const TokenSink& sink) const override {
    size_t end = 0;
    encode_words({&word, 1}, sink, {&end, 1});
  }

  void encode_words(std::span<const std::string_view> words, const TokenSink& sink,
                    std::span<size_t> ends) const override {
    const size_t begin = sink.ids.size();
    for (size_t i = 0; i < words.size(); ++i) {
      add_symbols(words[i], sink.ids);
      ends[i] = sink.ids.size();
    }
    merger_->merge_and_pack(sink.ids, begin, ends, sink.workspace);
  }

  // In scripts that the vocabulary barely covers, these cut long, rare words into common pieces.
  // With ignore_merges, such a piece could be a token that merging would not have reached.
  std::vector<SharedSplitter> safe_cuts() const override {
    if (ignore_merges_) return {};
    splitters::JoinedBytes joined(splitters::kBytePairs);
    raw_tokens_.for_each([&](std::string_view token, TokenId /*id*/) {
      for (size_t i = 1; i < token.size(); ++i) {
        joined[splitters::byte_pair(token[i - 1], token[i])] = true;
      }
    });
    return {splitters::between_unjoined(joined, false)};
  }

 private:
  void add_symbols(std::string_view word, Buffer<TokenId>& ids) const {
    if (ignore_merges_) {
      if (const auto id = raw_tokens_.id_of(word)) return ids.push_back(*id);
    }
    check_word_length(word);
    TokenId* out = ids.make_room(word.size());
    for (const uint8_t byte : word) *out++ = byte_ids_[byte];
    ids.commit(out);
  }

  ByteIds byte_ids_;
  std::shared_ptr<const Merger> merger_;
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
