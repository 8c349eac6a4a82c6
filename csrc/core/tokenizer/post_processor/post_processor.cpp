#include "core/tokenizer/post_processor/post_processor.h"

#include <algorithm>
#include <stdexcept>

#include "core/common/portability.h"

namespace hotops::tokenizer {
namespace {

void truncate(Buffer<TokenId>& ids, size_t first, const Truncation& truncation, size_t reserved) {
  const size_t length = truncation.room(reserved);
  if (ids.size() - first <= length) return;
  if (truncation.refuses(length)) {
    throw std::invalid_argument(
        "the text is too long, and the file truncates only a pair's second");
  }
  TokenId* end = ids.data() + ids.size();
  if (truncation.drops_left) std::copy(end - length, end, ids.data() + first);
  ids.commit(ids.data() + first + length);
}

}  // namespace

size_t Truncation::room(size_t reserved) const {
  // Like Hugging Face's tokenizers, ignore a limit that the special tokens alone exceed.
  return length < reserved ? SIZE_MAX : length - reserved;
}

void PostProcessor::apply(Buffer<TokenId>& ids, bool with_special, bool truncates,
                          FunctionRef<void()> encode) const {
  std::optional<size_t> first;
  size_t count = 0;
  for (const Slot& slot : templates[with_special ? 1 : 0]) {
    if (slot.is_special()) {
      ids.push_back(slot.id);
    } else if (first) {
      TokenId* out = ids.make_room(count);
      ids.commit(std::copy_n(ids.data() + *first, count, out));
    } else {
      first = ids.size();
      encode();
      if (truncates && truncation) truncate(ids, *first, *truncation, with_special ? reserved : 0);
      count = ids.size() - *first;
    }
  }
}

size_t Padding::width(size_t longest) const {
  const size_t target = length.value_or(longest);
  return multiple.value_or(0) > 0 ? ceil_div(target, *multiple) * *multiple : target;
}

void Padding::apply(PackedIds& packed) const {
  size_t longest = 0;
  for (size_t i = 1; i < packed.offsets.size(); ++i) {
    longest = std::max<size_t>(longest, packed.offsets[i] - packed.offsets[i - 1]);
  }
  const size_t target = width(longest);

  Buffer<TokenId> padded;
  size_t begin = 0;
  for (size_t i = 1; i < packed.offsets.size(); ++i) {
    const auto ids = packed.ids.items().subspan(begin, packed.offsets[i] - begin);
    const size_t missing = target - std::min(target, ids.size());
    if (!on_left) padded.append(ids);
    padded.commit(std::fill_n(padded.make_room(missing), missing, id));
    if (on_left) padded.append(ids);
    begin = std::exchange(packed.offsets[i], std::ssize(padded));
  }
  packed.ids = std::move(padded);
}

}  // namespace hotops::tokenizer
