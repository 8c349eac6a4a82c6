// The normalizers, by the file that defines them.
#pragma once

#include "core/tokenizer/normalizers/normalizer.h"

namespace hotops::tokenizer {

// normal_forms.cpp
Normalizer nfc_normalizer(Format format);
Normalizer nfd_normalizer(Format format);
Normalizer nfkc_normalizer(Format format);
Normalizer nfkd_normalizer(Format format);

// character_maps.cpp
Normalizer lowercase_normalizer(Format format);
Normalizer strip_accents_normalizer();
Normalizer nmt_normalizer();
Normalizer byte_level_normalizer();
void insert_lowercase(Rewriter& rewriter, size_t source, char32_t code, Format format);

// bert.cpp
struct BertOptions {
  bool clean_text;
  bool space_ideographs;
  bool strip_accents;
  bool lowercase;
  Format format;
};
Normalizer bert_normalizer(const BertOptions& options);

// precompiled.cpp
Normalizer read_precompiled(const JsonField& charsmap);

// replace.cpp
Normalizer read_replace(const JsonField& field);

}  // namespace hotops::tokenizer
