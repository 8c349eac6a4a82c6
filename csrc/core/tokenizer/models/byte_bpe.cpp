#include "core/tokenizer/models/byte_bpe.h"

#include <array>

#include "core/tokenizer/models/byte_symbols.h"
#include "core/tokenizer/text/byte_level.h"

namespace hotops::tokenizer::models {
namespace {

constexpr size_t kWordsAtOnce = 256;

class ByteBpe final : public Model {
 public:
  ByteBpe(const Vocabulary& vocabulary, const ByteIds& byte_ids,
          std::shared_ptr<const Merger> merger, bool ignore_merges)
      : symbols_(byte_ids, *merger, vocabulary),
        merger_(std::move(merger)),
        joined_(splitters::kBytePairs) {
    std::vector<std::pair<std::string, TokenId>> tokens;
    vocabulary.for_each([&](std::string_view token, TokenId id) {
      std::optional<std::string> bytes = byte_level_to_bytes(token);
      if (!bytes || bytes->empty()) return;
      for (size_t i = 1; i < bytes->size(); ++i) {
        joined_[splitters::byte_pair((*bytes)[i - 1], (*bytes)[i])] = true;
      }
      tokens.emplace_back(std::move(*bytes), id);
      if (tokens.size() == kWordsAtOnce) add_whole_words(std::exchange(tokens, {}), ignore_merges);
    });
    add_whole_words(tokens, ignore_merges);
  }

  void encode(std::string_view word, const TokenSink& sink) const override {
    size_t end = 0;
    encode_words({&word, 1}, sink, {&end, 1});
  }

  void encode_words(std::span<const std::string_view> words, const TokenSink& sink,
                    std::span<size_t> ends) const override {
    const size_t begin = sink.ids.size();
    std::array<TokenId, kWordsAtOnce> whole;
    for (size_t i = 0; i < words.size(); ++i) {
      if (i % kWordsAtOnce == 0) {
        whole_words_.ids_of(words.subspan(i, std::min(kWordsAtOnce, words.size() - i)),
                            whole.data());
      }
      const TokenId id = whole[i % kWordsAtOnce];
      check_word_length(words[i]);
      id == kNoToken ? symbols_.append(words[i], sink.ids) : sink.ids.push_back(id);
      ends[i] = sink.ids.size();
    }
    merger_->merge_and_compact(sink.ids, begin, ends, sink.workspace);
  }

  // In scripts that the vocabulary barely covers, this splits long, rare words into common pieces.
  std::vector<SharedSplitter> safe_splitters() const override {
    if (!whole_words_agree_) return {};
    return {splitters::between_unjoined(joined_, false)};
  }

  std::optional<ByteBpeParts> byte_bpe_parts() const override {
    return ByteBpeParts{symbols_.byte_ids(), *merger_, whole_words_};
  }

 private:
  void add_whole_words(const std::vector<std::pair<std::string, TokenId>>& tokens,
                       bool ignore_merges) {
    Buffer<TokenId> ids;
    Buffer<uint64_t> workspace;
    std::vector<size_t> ends{0};
    for (const auto& [bytes, id] : tokens) {
      symbols_.append_bytes(bytes, ids);
      ends.push_back(ids.size());
    }
    merger_->merge_and_compact(ids, 0, std::span(ends).subspan(1), workspace);
    for (size_t i = 0; i < tokens.size(); ++i) {
      const auto& [bytes, id] = tokens[i];
      const bool is_reached = ends[i + 1] - ends[i] == 1 && ids.data()[ends[i]] == id;
      if (is_reached || ignore_merges) whole_words_.add(bytes, id);
      whole_words_agree_ &= is_reached || !ignore_merges;
    }
  }

  ByteSymbols symbols_;
  std::shared_ptr<const Merger> merger_;
  splitters::JoinedBytes joined_;
  // Words that encode to a single token, as most cache misses do.
  Vocabulary whole_words_;
  // Whether merging alone produces each whole word. If not (with ignore_merges), an extra split
  // could create a word that is looked up whole where it should have been merged.
  bool whole_words_agree_ = true;
};

}  // namespace

std::unique_ptr<const Model> byte_bpe(const Vocabulary& vocabulary,
                                      std::shared_ptr<const Merger> merger, bool ignore_merges) {
  ByteIds byte_ids{};
  for (int byte = 0; byte < 256; ++byte) {
    const std::optional<TokenId> id = vocabulary.id_of(byte_level_char(byte));
    if (!id && byte != 0xC0 && byte != 0xC1 && byte < 0xF5) return nullptr;
    byte_ids[byte] = id.value_or(0);
  }
  return std::make_unique<ByteBpe>(vocabulary, byte_ids, std::move(merger), ignore_merges);
}

}  // namespace hotops::tokenizer::models
