#include "core/tokenizer/normalizers/character_rule.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "core/tokenizer/normalizers/blocks.h"

namespace hotops::tokenizer {
namespace {

constexpr char32_t kTabulatedCodes = 0x20000;
constexpr char32_t kDelete = 0x7F;
constexpr uint8_t kLetters = 26;

// A character's output is copied with one move of this size. Longer outputs go through the rule.
using Result = std::array<char, 16>;

enum class Kind : uint8_t { kUnseen, kKept, kChanged, kByRule };

struct alignas(uint32_t) Entry {
  Kind kind;
  uint8_t length;
  uint8_t lead;
  uint8_t trail;
};

// A table by first byte, for decoding a character of up to three bytes without a branch.
struct FirstByte {
  uint16_t high_bits;
  uint8_t shift;
  uint8_t width;
};

constexpr auto kFirstBytes = [] {
  std::array<FirstByte, 0xF0> all{};
  for (uint16_t byte = 0; byte < 0x80; ++byte) all[byte] = {byte, 12, 1};
  for (int bits = 0; bits < 32; ++bits) all[0xC0 | bits] = {static_cast<uint16_t>(bits << 6), 6, 2};
  for (int bits = 0; bits < 16; ++bits)
    all[0xE0 | bits] = {static_cast<uint16_t>(bits << 12), 0, 3};
  return all;
}();

struct Character {
  char32_t slot;
  size_t width;
};

// Always reads at least three bytes. Characters beyond the table all map to one extra slot.
Character read_padded(const char* bytes) {
  const auto first = static_cast<uint8_t>(bytes[0]);
  if (first >= kFirstBytes.size()) [[unlikely]] {
    return {std::min(character_at({bytes, 4}, 0), kTabulatedCodes), 4};
  }
  const FirstByte form = kFirstBytes[first];
  const char32_t low_bits = (bytes[1] & 0x3F) << 6 | (bytes[2] & 0x3F);
  return {form.high_bits | low_bits >> form.shift, form.width};
}

char lower_ascii(char byte, uint8_t letters) {
  return static_cast<char>(byte + (static_cast<uint8_t>(byte - 'A') < letters ? 'a' - 'A' : 0));
}

class RuleTable {
 public:
  explicit RuleTable(std::unique_ptr<const CharacterRule> rule)
      : rule_(std::move(rule)),
        entries_(kTabulatedCodes + 1),
        results_(std::make_unique_for_overwrite<Result[]>(kTabulatedCodes)) {
    entries_.back() = {Kind::kByRule, 0, 0, 0};
    for (char32_t code = 0; code <= kDelete; ++code) learn(code);
    bool lowers = true;
    for (char byte = 'A'; byte <= 'Z'; ++byte) lowers &= gives(byte, lower_ascii(byte, kLetters));
    lowered_letters_ = lowers ? kLetters : 0;
    for (char byte = 0; byte < char{kDelete}; ++byte) {
      if (!gives(byte, byte)) first_kept_ = byte + 1;
      if (!gives(byte, lower_ascii(byte, lowered_letters_))) first_copied_ = byte + 1;
      ascii_trail_ = std::max(ascii_trail_, entry_of(byte).trail);
    }
  }

  // Only scans until the first change, so text that is already normalized is never copied.
  void apply(Rewriter& rewriter) const {
    const std::string_view text = rewriter.input();
    Buffer<char>* output = nullptr;
    while (rewriter.position() < text.size()) {
      const size_t start = rewriter.position();
      if (output != nullptr) output = &rewriter.output();
      const size_t stop = start + (output != nullptr ? pass<true>(text.substr(start), output)
                                                     : pass<false>(text.substr(start), output));
      const Span cluster = stop < text.size() ? cluster_around(rewriter, stop) : Span{stop, stop};
      if (output != nullptr) {
        undo_output(text.substr(cluster.begin, stop - cluster.begin), *output);
        rewriter.drop_to(cluster.begin);
      } else {
        rewriter.keep_to(cluster.begin);
      }
      if (stop == text.size()) return;
      rule_->rewrite(rewriter, cluster.end);
      const bool is_change = learn(character_at(text, stop)) == Kind::kChanged;
      if (is_change && !rewriter.tracks_origins()) output = &rewriter.output();
    }
  }

 private:
  Entry entry_of(char32_t code) const { return entries_[code].load(std::memory_order_acquire); }

  bool gives(char byte, char result) const {
    const Entry entry = entry_of(byte);
    return entry.kind != Kind::kByRule && entry.length == 1 && results_[byte][0] == result;
  }

  // Fills a character's entry. One thread claims it, and the others use the rule in the meantime.
  Kind learn(char32_t code) const {
    std::atomic<Entry>& slot = entries_[std::min(code, kTabulatedCodes)];
    Entry seen = slot.load();
    if (seen.kind != Kind::kUnseen ||
        !slot.compare_exchange_strong(seen, {Kind::kByRule, 0, 0, 0})) {
      return seen.kind;
    }
    std::array<char, 4> bytes{};
    const std::string_view character(bytes.data(), write_utf8(code, bytes.data()));
    PieceStorage storage;
    Rewriter rewriter({character}, storage);
    rule_->rewrite(rewriter, character.size());
    const std::string_view result = rewriter.finish().text;
    const NeighborRule neighbor_rule = rule_->neighbor_rule(code, result);
    if (neighbor_rule.always || result.size() > sizeof(Result)) return Kind::kByRule;
    results_[code] = {};
    result.copy(results_[code].data(), result.size());
    const Kind kind = result == character ? Kind::kKept : Kind::kChanged;
    slot = {kind, static_cast<uint8_t>(result.size()), neighbor_rule.lead, neighbor_rule.trail};
    return kind;
  }

  // Runs the table over `text` until a character needs the rule, and returns that position. With
  // kCopy it writes to `output`. Without, it also stops at the first character that would change.
  template <bool kCopy>
  size_t pass(std::string_view text, Buffer<char>* output) const {
    size_t stop = text.size();
    // `seen` is the end of the last character looked up, and `copied` of the last one written.
    for_each_block(
        text, [&stop, output, entries = entries_.data(), results = results_.get(),
               first_plain = kCopy ? first_copied_ : first_kept_, letters = lowered_letters_,
               ascii_trail = ascii_trail_, trail = uint8_t{0}, seen = size_t{0},
               copied = size_t{0}](const Block& block) mutable {
          char* out = kCopy ? output->make_room(Block::kSize * (sizeof(Result) + 1)) : nullptr;
          const auto copy_to = [&](size_t end) {
            std::array<char, Block::kSize> run;
            const char* const from = block.bytes + (copied - block.start);
            for (size_t i = 0; i < run.size(); ++i) run[i] = lower_ascii(from[i], letters);
            std::memcpy(out, run.data(), run.size());
            out += end - copied;
            copied = end;
          };
          size_t end = block.start + block.size;
          uint64_t bits = block.where([=](uint8_t byte) {
            return (byte < first_plain) | (byte == kDelete) | (byte >= 0xC0);
          });
          for (; bits != 0; bits &= bits - 1) {
            const size_t at = block.start + std::countr_zero(bits);
            const auto [slot, width] = read_padded(block.bytes + (at - block.start));
            const Entry entry = entries[slot].load(std::memory_order_acquire);
            const bool touches = entry.lead < (at == seen ? trail : ascii_trail);
            trail = entry.trail;
            seen = at + width;
            if (entry.kind == Kind::kKept && !touches) continue;
            if (!kCopy || entry.kind != Kind::kChanged || touches) {
              stop = end = at;
              break;
            }
            copy_to(at);
            std::memcpy(out, results[slot].data(), sizeof(Result));
            out += entry.length;
            copied = seen;
          }
          if (kCopy) {
            copy_to(std::max(end, copied));
            output->commit(out);
          }
          return bits == 0;
        });
    return stop;
  }

  // Removes what the table has just written for these characters.
  void undo_output(std::string_view characters, Buffer<char>& output) const {
    size_t length = output.size();
    for (size_t at = 0; at < characters.size();)
      length -= entry_of(read_utf8(characters, at)).length;
    output.commit(output.data() + length);
  }

  Span cluster_around(const Rewriter& rewriter, size_t position) const {
    const std::string_view text = rewriter.input();
    size_t begin = position;
    while (begin > rewriter.position() && !rule_->starts_cluster(rewriter, begin)) {
      begin = character_start(text, begin - 1);
    }
    size_t end = position;
    do {
      end += utf8_length(text[end]);
    } while (end < text.size() && !rule_->starts_cluster(rewriter, end));
    return {begin, end};
  }

  std::unique_ptr<const CharacterRule> rule_;
  mutable std::vector<std::atomic<Entry>> entries_;
  std::unique_ptr<Result[]> results_;
  // ASCII from these bytes up to DEL needs no lookup: it is unchanged, or at most lowercased.
  uint8_t first_kept_ = 0;
  uint8_t first_copied_ = 0;
  uint8_t lowered_letters_ = 0;
  uint8_t ascii_trail_ = 0;
};

}  // namespace

Normalizer table_normalizer(std::unique_ptr<const CharacterRule> rule) {
  return [table = std::make_shared<const RuleTable>(std::move(rule))](Rewriter& rewriter) {
    table->apply(rewriter);
  };
}

}  // namespace hotops::tokenizer
