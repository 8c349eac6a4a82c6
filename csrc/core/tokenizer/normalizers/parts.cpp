#include "core/tokenizer/normalizers/parts.h"

#include <algorithm>

#include "core/tokenizer/normalizers/character_rule.h"

namespace hotops::tokenizer {

void Parts::add_decomposed(char32_t code, bool compatibly, size_t taken) {
  const Decomposition decomposition(code, compatibly, format_);
  for (const char32_t part : decomposition.codes()) {
    items.push_back({part, combining_class(part, format_), std::exchange(taken, 0)});
  }
}

void Parts::sort_marks() {
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::ranges::find(first + 1, items.end(), 0, &Part::combining_class);
    if (!std::ranges::is_sorted(first, last, {}, &Part::combining_class)) {
      std::ranges::stable_sort(first, last, {}, &Part::combining_class);
    }
    first = last;
  }
}

void Parts::compose_pairs() {
  Part* starter = nullptr;
  Part* end = items.data();
  for (const Part part : items) {
    const bool reaches_starter =
        starter != nullptr &&
        (starter == end - 1 || end[-1].combining_class < part.combining_class);
    const char32_t composite = reaches_starter ? compose(starter->code, part.code, format_) : 0;
    if (composite != 0) {
      starter->code = composite;
      starter->taken += part.taken;
      continue;
    }
    if (part.combining_class == 0) starter = end;
    *end++ = part;
  }
  items.resize(end - items.data());
}

void Parts::write(Rewriter& rewriter, size_t end) const {
  const std::string_view text = rewriter.input();
  size_t next = rewriter.position();
  rewriter.drop_to(end);
  for (const Part& part : items) {
    insert_character(rewriter, part.taken > 0 ? next : next - 1, part.code);
    for (size_t i = 0; i < part.taken; ++i) next += utf8_length(text[next]);
  }
}

}  // namespace hotops::tokenizer
