// The normalizers, by the file that defines them.
#pragma once

#include "core/tokenizer/normalizers/normalizer.h"

namespace hotops::tokenizer {

// normal_forms.cpp
Normalizer nfc_normalizer();
Normalizer nfd_normalizer();
Normalizer nfkc_normalizer();
Normalizer nfkd_normalizer();

// character_maps.cpp
Normalizer lowercase_normalizer();
Normalizer strip_accents_normalizer();
Normalizer nmt_normalizer();
Normalizer byte_level_normalizer();
void insert_lowercase(Rewriter& rewriter, size_t source, char32_t code);

// bert.cpp
struct BertOptions {
  bool clean_text;
  bool space_ideographs;
  bool strip_accents;
  bool lowercase;
};
Normalizer bert_normalizer(const BertOptions& options);

// precompiled.cpp
Normalizer read_precompiled(const JsonField& charsmap);

// replace.cpp
Normalizer read_replace(const JsonField& field);

}  // namespace hotops::tokenizer
