#pragma once

#include <cstdint>

#include "core/common/portability.h"

namespace hotops::tokenizer::gpu {

// What NFC and single_word need to know of a code point.
struct alignas(2) CharacterTraits {
  static constexpr uint8_t kChanges = 1;           // NFC changes it even when it stands alone.
  static constexpr uint8_t kComposesBackward = 2;  // It may compose with an earlier character.
  static constexpr uint8_t kComposesForward = 4;   // It may compose with a later one.
  static constexpr uint8_t kInWords = 8;           // As is_word_character().

  uint8_t combining_class = 0;
  uint8_t flags = 0;

  HOTOPS_HOST_DEVICE bool is(uint8_t flag) const { return (flags & flag) != 0; }
};

// NFC leaves a text as it is if this is false for all its adjacent characters. Unicode's quick
// check doubts every character that composes backward, and so most text in Indic scripts. This one
// also looks at the character before it.
HOTOPS_HOST_DEVICE bool nfc_may_change(CharacterTraits before, CharacterTraits now) {
  if (now.is(CharacterTraits::kChanges)) return true;
  const bool is_second_mark = now.combining_class != 0 && before.combining_class != 0;
  if (is_second_mark && now.combining_class < before.combining_class) return true;
  return now.is(CharacterTraits::kComposesBackward) &&
         (is_second_mark || before.is(CharacterTraits::kComposesForward));
}

}  // namespace hotops::tokenizer::gpu
