#include "core/tokenizer/cache/word_entry.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace hotops::tokenizer {

WordKey WordKey::of_long(std::string_view word) {
  return {XXH3_64bits(word.data(), word.size()), kLongTag | word.size()};
}

}  // namespace hotops::tokenizer
