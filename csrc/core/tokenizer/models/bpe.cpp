// BPE over a word's characters, with every option of tokenizer.json. byte_bpe.cpp has the faster
// variant for byte-level vocabularies.
#include "core/tokenizer/models/byte_bpe.h"
#include "core/tokenizer/models/byte_fallback.h"
#include "core/tokenizer/models/models.h"
#include "core/tokenizer/models/usable_merges.h"

namespace hotops::tokenizer::models {
namespace {

using splitters::byte_pair;
constexpr char32_t kTabledCharacters = 0x10000;

// Whether every merged token's string is exactly the text that it covers. That fails with a prefix
// or suffix, or if a byte-fallback token or the unknown token takes part in a merge.
bool merges_are_literal(const Vocabulary& vocabulary, const std::vector<Merge>& merges,
                        const BpeOptions& options) {
  if (options.has_affixes()) return false;
  std::vector<bool> is_fallback(vocabulary.size());
  const ByteFallback bytes(vocabulary, options.byte_fallback);
  for (int value = 0; value < 256; ++value) {
    const TokenId id = bytes[static_cast<char>(value)];
    if (id != kNoToken) is_fallback[id] = true;
  }
  const auto unknown = options.unknown ? vocabulary.id_of(*options.unknown) : std::nullopt;
  if (unknown) is_fallback[*unknown] = true;
  return std::ranges::none_of(merges, [&](const Merge& merge) {
    return is_fallback[merge.left] || is_fallback[merge.right];
  });
}

class Bpe final : public Model {
 public:
  Bpe(SharedVocabulary vocabulary, std::vector<Merge> merges, BpeOptions options)
      : vocabulary_(std::move(vocabulary)),
        merger_(std::make_shared<Merger>(std::move(merges))),
        options_(std::move(options)),
        unknown_(*vocabulary_, options_.unknown.value_or("")),
        bytes_(*vocabulary_, options_.byte_fallback),
        character_ids_(kTabledCharacters, kNoToken) {
    vocabulary_->for_each([&](std::string_view token, TokenId id) {
      size_t end = 0;
      const char32_t code = token.empty() ? kTabledCharacters : read_utf8(token, end);
      if (end == token.size() && code < kTabledCharacters) character_ids_[code] = id;
    });
  }

  void encode(std::string_view word, const TokenSink& sink) const override {
    const size_t begin = sink.ids.size();
    add_symbols(word, sink);
    size_t end = sink.ids.size();
    if (sink.spans != nullptr) return merge_with_spans(sink.ids.data() + begin, end - begin, sink);
    merger_->merge_and_compact(sink.ids, begin, {&end, 1}, sink.workspace);
  }

  void encode_words(std::span<const std::string_view> words, const TokenSink& sink,
                    std::span<size_t> ends) const override {
    const size_t begin = sink.ids.size();
    for (size_t i = 0; i < words.size(); ++i) {
      if (!add_plain_symbols(words[i], sink.ids)) add_symbols(words[i], sink);
      ends[i] = sink.ids.size();
    }
    merger_->merge_and_compact(sink.ids, begin, ends, sink.workspace);
  }

  // SentencePiece's models have no pre-tokenizer, but few of their merges join a space to what
  // comes before it, or letters to digits and punctuation.
  std::vector<SharedSplitter> safe_splitters() const override {
    if (options_.has_affixes() || options_.ignore_merges) return {};
    std::vector<SharedSplitter> cuts;
    if (SharedSplitter spaces = splitter_before_spaces()) cuts.push_back(std::move(spaces));
    if (tokens_are_literal()) cuts.push_back(splitters::between_unjoined(joined_bytes(), true));
    return cuts;
  }

  std::unique_ptr<const Model> for_raw_bytes() const override {
    return options_.has_affixes() ? nullptr
                                  : byte_bpe(*vocabulary_, merger_, options_.ignore_merges);
  }

  std::unique_ptr<const Model> for_raw_spaces(const std::string& marker) const override {
    const std::optional<TokenId> id = vocabulary_->id_of(marker);
    if (!id || options_.has_affixes() || options_.ignore_merges) return nullptr;
    auto model = std::make_unique<Bpe>(*this);
    model->space_ = marker;
    model->character_ids_[' '] = *id;
    return model;
  }

 private:
  SharedSplitter splitter_before_spaces() const {
    if (space_ != " ") return splitter_before(" ", space_);
    for (const std::string marker : {"\u2581", "\u0120", " "}) {
      if (SharedSplitter cuts = splitter_before(marker, marker)) return cuts;
    }
    return nullptr;
  }

  SharedSplitter splitter_before(const std::string& in_text, const std::string& in_tokens) const {
    if (!vocabulary_->id_of(in_tokens) || marker_count(in_tokens) < vocabulary_->size() / 16) {
      return nullptr;
    }
    std::optional<std::u32string> joiners = characters_before(in_tokens);
    if (!joiners) return nullptr;
    // The text has the marker itself too, but most often a space in its place.
    if (joiners->find(character_at(space_, 0)) != std::u32string::npos) joiners->push_back(' ');
    return splitters::before_marker(in_text, *joiners);
  }

  // Whether no character can be unknown, and every merged token's string is the text it covers.
  bool tokens_are_literal() const {
    for (int value = 0; value < 256; ++value) {
      const auto byte = static_cast<char>(value);
      const bool is_character = value < 0x80 && character_ids_[value] != kNoToken;
      if (!is_character && !bytes_.covers({&byte, 1})) return false;
    }
    return merges_are_literal(*vocabulary_, merger_->merges(), options_);
  }

  splitters::JoinedBytes joined_bytes() const {
    std::vector<std::array<char, 2>> edges(vocabulary_->size());
    vocabulary_->for_each([&](std::string_view token, TokenId id) {
      if (!token.empty()) edges[id] = {token.front(), token.back()};
    });
    splitters::JoinedBytes joined(splitters::kBytePairs);
    for (const Merge& merge : merger_->merges()) {
      joined[byte_pair(edges[merge.left][1], edges[merge.right][0])] = true;
    }
    // A space can join whatever its marker can. The second loop builds on the first, which covers
    // two spaces in a row.
    for (int value = 0; value < 256; ++value) {
      const auto byte = static_cast<char>(value);
      if (joined[byte_pair(byte, space_.front())]) joined[byte_pair(byte, ' ')] = true;
    }
    for (int value = 0; value < 256; ++value) {
      const auto byte = static_cast<char>(value);
      if (joined[byte_pair(space_.back(), byte)]) joined[byte_pair(' ', byte)] = true;
    }
    return joined;
  }

  TokenId marker_count(std::string_view marker) const {
    TokenId count = 0;
    vocabulary_->for_each(
        [&](std::string_view token, TokenId /*id*/) { count += token.starts_with(marker); });
    return count;
  }

  // The characters that can precede `marker` inside a token. Returns nullopt if that can't be told,
  // because a byte-fallback token or the unknown token, which stand for other text, precedes it.
  std::optional<std::u32string> characters_before(std::string_view marker) const {
    std::u32string joiners;
    for (const Merge& merge : merger_->merges()) {
      if (!vocabulary_->token_of(merge.right)->starts_with(marker)) continue;
      const std::string_view left = *vocabulary_->token_of(merge.left);
      const bool ends_in_a_byte = left.size() >= 6 && left.substr(left.size() - 6, 3) == "<0x";
      const bool ends_unknown = options_.unknown && left.ends_with(*options_.unknown);
      if (left.empty() || ends_in_a_byte || ends_unknown) return std::nullopt;
      joiners.push_back(character_around(left, left.size() - 1));
    }
    // Without an unknown token, unknown characters are dropped and their neighbours become
    // adjacent.
    if (!options_.unknown && !joiners.empty()) return std::nullopt;
    return joiners;
  }

  // The fast path. Adds nothing and returns false unless every character is a token.
  bool add_plain_symbols(std::string_view word, Buffer<TokenId>& ids) const {
    if (options_.has_affixes() || options_.ignore_merges) return false;
    check_word_length(word);
    TokenId* out = ids.make_room(word.size());
    for (size_t end = 0; end < word.size();) {
      const char32_t code = read_utf8(word, end);
      if (code >= kTabledCharacters || character_ids_[code] == kNoToken) return false;
      *out++ = character_ids_[code];
    }
    ids.commit(out);
    return true;
  }

  // As in Hugging Face's tokenizers, spans are running sums of lengths, so a dropped character
  // shifts the later ones.
  void add_symbols(std::string_view word, const TokenSink& sink) const {
    if (options_.ignore_merges) {
      if (const auto id = vocabulary_->id_of(word)) return sink.add(*id, {0, word.size()});
    }
    check_word_length(word);
    size_t covered = 0;
    const auto add = [&](TokenId id, size_t length) {
      sink.add(id, {covered, covered + length});
      covered += length;
    };
    size_t unknown_bytes = 0;
    const auto add_unknown = [&] {
      if (unknown_bytes > 0) add(unknown_.id(), std::exchange(unknown_bytes, 0));
    };
    std::string affixed;
    for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
      const char32_t code = read_utf8(word, end);
      std::string_view symbol(word.data() + begin, end - begin);
      if (options_.has_affixes()) {
        affixed.assign(begin > 0 ? options_.prefix : "").append(symbol);
        symbol = end == word.size() ? affixed.append(options_.suffix) : affixed;
      }
      const TokenId id = symbol.size() == end - begin && code < kTabledCharacters
                             ? character_ids_[code]
                             : vocabulary_->id_of(symbol).value_or(kNoToken);
      if (id != kNoToken) {
        add_unknown();
        add(id, end - begin);
      } else if (bytes_.covers(symbol)) {
        for (const char byte : symbol) add(bytes_[byte], 1);
      } else if (options_.unknown) {
        if (!options_.fuse_unknown) add_unknown();
        unknown_bytes += end - begin;
      }
    }
    add_unknown();
  }

  void merge_with_spans(TokenId* ids, size_t count, const TokenSink& sink) const {
    merger_->merge(ids, 0, {&count, 1}, sink.workspace);
    Span* spans = sink.spans->data() + sink.spans->size() - count;
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      if (ids[i] == kNoToken) {
        spans[kept - 1].end = spans[i].end;
      } else {
        ids[kept] = ids[i];
        spans[kept++] = spans[i];
      }
    }
    sink.ids.commit(ids + kept);
    sink.spans->commit(spans + kept);
  }

  SharedVocabulary vocabulary_;
  std::shared_ptr<const Merger> merger_;
  BpeOptions options_;
  UnknownToken unknown_;
  ByteFallback bytes_;
  std::vector<TokenId> character_ids_;
  std::string space_ = " ";  // What stands for a space in the vocabulary.
};

}  // namespace

std::unique_ptr<const Model> bpe(SharedVocabulary vocabulary, std::vector<Merge> merges,
                                 BpeOptions options) {
  if (vocabulary->size() > MergeRanks::kNeverMerges) {
    throw std::invalid_argument("model.vocab: ids must be below " +
                                std::to_string(MergeRanks::kNeverMerges));
  }
  if (merges_are_literal(*vocabulary, merges, options)) {
    merges = usable_merges(std::move(merges), *vocabulary);
  }
  return std::make_unique<Bpe>(std::move(vocabulary), std::move(merges), std::move(options));
}

}  // namespace hotops::tokenizer::models
