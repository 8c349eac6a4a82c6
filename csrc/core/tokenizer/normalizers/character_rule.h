// Most normalizers map most characters to the same output in any context. Such a normalizer is
// written as a simple, slow CharacterRule. table_normalizer() memoizes the rule's output for each
// character, and calls the rule only where context matters.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "core/tokenizer/normalizers/normalizer.h"
#include "core/tokenizer/unicode/normalization.h"

namespace hotops::tokenizer {

// Says when a character's output depends on its neighbours, so that the table can't be used:
// always, or when its `lead` is below the previous character's `trail`. For Unicode normal forms
// these are combining classes. Printable ASCII must keep the default `lead`.
struct NeighborRule {
  uint8_t lead = UINT8_MAX;
  uint8_t trail = 0;
  bool always = false;
};

class CharacterRule {
 public:
  virtual ~CharacterRule() = default;

  // Rewrites whole clusters, from the rewriter's position to `end`.
  virtual void rewrite(Rewriter& rewriter, size_t end) const = 0;

  // A cluster is a run of characters that affect each other. `position` is below the text's size.
  virtual bool starts_cluster(const Rewriter& /*rewriter*/, size_t /*position*/) const {
    return true;
  }

  // `result` is what the character becomes when it stands alone.
  virtual NeighborRule neighbor_rule(char32_t /*code*/, std::string_view /*result*/) const {
    return {};
  }
};

// The table has an entry for each character of the first two planes, filled on first use.
Normalizer table_normalizer(std::unique_ptr<const CharacterRule> rule);

inline void insert_character(Rewriter& rewriter, size_t source, char32_t code) {
  std::array<char, 4> bytes{};
  rewriter.insert_from(source, {bytes.data(), write_utf8(code, bytes.data())});
}

}  // namespace hotops::tokenizer
