// The standard decoders of tokenizer.json. Each edits a list of tokens in place. The decoded text
// is the concatenation of the list after the last decoder.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace hotops::tokenizer {

class Pattern;

using Decoder = std::function<void(std::vector<std::string>& tokens)>;

namespace decoders {

Decoder byte_level();
Decoder byte_fallback();
Decoder fuse(std::string separator);
Decoder replace(std::shared_ptr<const Pattern> pattern, std::string content);
Decoder strip(std::string character, size_t from_start, size_t from_end);
Decoder metaspace(std::string replacement, bool was_prepended);
Decoder word_piece(std::string prefix, bool cleanup);
Decoder word_suffix(std::string suffix);
Decoder ctc(std::string pad_token, std::string word_delimiter, bool cleanup);

}  // namespace decoders

class JsonField;
std::vector<Decoder> read_decoders(const JsonField& field);

}  // namespace hotops::tokenizer
