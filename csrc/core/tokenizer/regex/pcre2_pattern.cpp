#include "core/tokenizer/regex/pcre2_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>
#include <optional>
#include <stdexcept>

namespace hotops::tokenizer {
namespace {

template <auto kFree>
struct FreeWith {
  void operator()(auto* object) const { kFree(object); }
};

using Code = std::unique_ptr<pcre2_code, FreeWith<pcre2_code_free>>;
using MatchData = std::unique_ptr<pcre2_match_data, FreeWith<pcre2_match_data_free>>;
using MatchContext = std::unique_ptr<pcre2_match_context, FreeWith<pcre2_match_context_free>>;
using JitStack = std::unique_ptr<pcre2_jit_stack, FreeWith<pcre2_jit_stack_free>>;

template <class Object>
Object* allocated(Object* object) {
  if (object == nullptr) throw std::bad_alloc();
  return object;
}

std::string describe_error(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Match limits that scale with the text, for the rare match that exceeds PCRE2's defaults. A
// repeated group uses steps and stack for each repetition. Stack pages cost nothing until touched.
class RelaxedLimits {
 public:
  explicit RelaxedLimits(size_t text_bytes) {
    const size_t steps = std::min<size_t>(kMinSteps + kStepsPerByte * text_bytes, UINT32_MAX);
    const size_t stack_bytes = std::min(kMinStack + kStackPerByte * text_bytes, kMaxStack);
    pcre2_set_match_limit(context(), steps);
    pcre2_set_depth_limit(context(), steps);
    pcre2_set_heap_limit(context(), kMaxStack / 1024);
    stack_.reset(pcre2_jit_stack_create(kMinStack, stack_bytes, nullptr));
    pcre2_jit_stack_assign(context(), nullptr, stack_.get());
  }

  pcre2_match_context* context() const { return context_.get(); }

 private:
  static constexpr size_t kMinSteps = 20'000'000;
  static constexpr size_t kStepsPerByte = 64;
  static constexpr size_t kMinStack = size_t{1} << 20;
  static constexpr size_t kStackPerByte = 256;
  static constexpr size_t kMaxStack = size_t{1} << 30;

  JitStack stack_;
  MatchContext context_{allocated(pcre2_match_context_create(nullptr))};
};

class Pcre2Pattern final : public Pattern {
 public:
  Pcre2Pattern(std::string_view regex, std::string name) : name_(std::move(name)) {
    const std::string source = "(*LF)" + std::string(regex);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                              PCRE2_UTF | PCRE2_MULTILINE, &error, &error_offset, nullptr));
    if (code_ == nullptr) throw std::invalid_argument("PCRE2 refuses it: " + describe_error(error));
    // Some systems forbid executable memory. The interpreter gives the same matches.
    is_jitted_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
  }

  void for_each_match(std::string_view text, FunctionRef<void(Span)> found) const override {
    if (text.empty()) return;
    std::optional<RelaxedLimits> limits;
    size_t last_end = std::string_view::npos;
    for (size_t from = 0; from <= text.size();) {
      const std::optional<Span> match = search(text, from, limits);
      if (!match) return;
      if (match->end == last_end) {
        // Skip an empty match at the end of the previous match.
        from += from < text.size() ? utf8_length(text[from]) : 1;
      } else {
        found(*match);
        from = last_end = match->end;
      }
    }
  }

 private:
  std::optional<Span> search(std::string_view text, size_t from,
                             std::optional<RelaxedLimits>& limits) const {
    // All patterns on this thread share it, so read it before the next stage runs.
    thread_local const MatchData match_data(allocated(pcre2_match_data_create(1, nullptr)));
    pcre2_match_data* data = match_data.get();
    const auto attempt = [&] {
      return (is_jitted_ ? pcre2_jit_match : pcre2_match)(
          code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
          PCRE2_NO_UTF_CHECK, data, limits ? limits->context() : nullptr);
    };
    int result = attempt();
    if (result < PCRE2_ERROR_NOMATCH && !limits) {
      limits.emplace(text.size());
      result = attempt();
    }
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) {
      throw std::invalid_argument(name_ + " backtracks too much on this text (" +
                                  describe_error(result) + ")");
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data);
    return Span{bounds[0], bounds[1]};
  }

  std::string name_;
  Code code_;
  bool is_jitted_;
};

}  // namespace

std::shared_ptr<const Pattern> compile_pcre2(std::string_view regex, std::string name) {
  return std::make_shared<Pcre2Pattern>(regex, std::move(name));
}

}  // namespace hotops::tokenizer
