// Most normalizers turn most characters into the same text wherever these stand. Such a normalizer
// is written once, as a plain rule, and a table of the rule's results does the bulk of the work.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "core/tokenizer/normalizers/normalizer.h"
#include "core/tokenizer/unicode/normalization.h"

namespace hotops::tokenizer {

// When a character's result depends on its neighbours: always, or if its `lead` is below the
// `trail` of the character before it. Printable ASCII must keep the default lead.
struct Contact {
  uint8_t lead = UINT8_MAX;
  uint8_t trail = 0;
  bool always = false;
};

class CharacterRule {
 public:
  virtual ~CharacterRule() = default;

  // Rewrites whole clusters, from the rewriter's position to `end`.
  virtual void rewrite(Rewriter& rewriter, size_t end) const = 0;

  // Clusters are the runs of characters that affect each other. `position` is inside the text.
  virtual bool starts_cluster(const Rewriter& /*rewriter*/, size_t /*position*/) const {
    return true;
  }

  // `result` is what the character becomes when it stands alone.
  virtual Contact contact(char32_t /*code*/, std::string_view /*result*/) const { return {}; }
};

// The table has a slot for each character of the first two planes, filled when it is first met.
Normalizer tabulate(std::unique_ptr<const CharacterRule> rule);

inline void insert_character(Rewriter& rewriter, size_t source, char32_t code) {
  std::array<char, 4> bytes{};
  rewriter.insert_from(source, {bytes.data(), write_utf8(code, bytes.data())});
}

}  // namespace hotops::tokenizer
