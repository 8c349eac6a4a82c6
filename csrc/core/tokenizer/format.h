#pragma once

namespace hotops::tokenizer {

// The "version" of a tokenizer.json. Each gives the ids of the `tokenizers` that writes it: 0.23
// for "1.0", and 1.x for "2.0". The two know different editions of Unicode.
enum class Format { kVersion1, kVersion2 };

}  // namespace hotops::tokenizer
