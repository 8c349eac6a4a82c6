#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>

#include "core/tokenizer/text/packed_text.h"
#include "ops/common/core_errors.h"
#include "ops/tokenizer/on_gpu.h"
#include "ops/tokenizer/stats.h"

namespace hotops::ops {
namespace {

size_t checked_budget(int64_t cache_bytes) {
  TORCH_CHECK_VALUE(cache_bytes >= 0, "expected cache_bytes of 0 or more, but got ", cache_bytes);
  return cache_bytes;
}

// The dispatcher passes only its own types, so the op gets its tokenizer as a custom class.
struct TokenizerHolder : torch::CustomClassHolder {
  using State = std::tuple<std::string, int64_t>;

  TokenizerHolder(const std::string& json, int64_t cache_bytes)
      : state(json, cache_bytes), engine(json, checked_budget(cache_bytes)) {}

  State state;
  tokenizer::Tokenizer engine;
};
using TokenizerPointer = c10::intrusive_ptr<TokenizerHolder>;

void check_vector(const char* name, const at::Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(
      (tensor.is_cpu() || tensor.is_cuda()) && tensor.dim() == 1 && tensor.scalar_type() == dtype,
      "tokenize: expected ", name, " to be a 1-D ", c10::getDtypeNames(dtype).first,
      " tensor on the CPU or a CUDA device, but got a ", tensor.dim(), "-D ",
      c10::getDtypeNames(tensor.scalar_type()).first, " one on ", tensor.device());
}

void check_packed_text(const at::Tensor& text, const at::Tensor& offsets) {
  check_vector("text", text, at::kByte);
  check_vector("offsets", offsets, at::kLong);
  TORCH_CHECK_VALUE(offsets.device() == text.device(),
                    "tokenize: expected offsets on the text's device, ", text.device(),
                    ", but they are on ", offsets.device());
}

std::shared_ptr<tokenizer::PackedIds> tokenize_on_cpu(const tokenizer::Tokenizer& engine,
                                                      const at::Tensor& text,
                                                      const at::Tensor& offsets,
                                                      const tokenizer::EncodeOptions& options,
                                                      int threads) {
  const at::Tensor bytes = text.contiguous();
  const at::Tensor edges = offsets.contiguous();
  return with_python_errors([&] {
    const std::vector<tokenizer::Text> texts = tokenizer::slice_texts(
        {static_cast<const char*>(bytes.const_data_ptr()), static_cast<size_t>(bytes.numel())},
        {edges.const_data_ptr<int64_t>(), static_cast<size_t>(edges.numel())});
    return engine.encode_shared(texts, threads, options);
  });
}

PackedTensors tokenize(const TokenizerPointer& holder, const at::Tensor& text,
                       const at::Tensor& offsets, bool add_special_tokens,
                       bool split_special_tokens) {
  check_packed_text(text, offsets);
  const tokenizer::EncodeOptions options{add_special_tokens, split_special_tokens};
  const int threads = at::get_num_threads();
  if (text.is_cuda()) return tokenize_on_gpu(holder->engine, text, offsets, options, threads);
  const auto packed = tokenize_on_cpu(holder->engine, text, offsets, options, threads);
  const auto keep_alive = [packed](void* /*data*/) {};
  return {at::from_blob(packed->ids.data(), {std::ssize(packed->ids)}, keep_alive, at::kInt),
          at::from_blob(packed->offsets.data(), {offsets.numel()}, keep_alive, at::kLong)};
}

template <class Id>
void store_documents(const tokenizer::PackedIds& packed, std::optional<int64_t> end_id, Id* ids,
                     int64_t* offsets) {
  Id* end = ids;
  offsets[0] = 0;
  for (size_t i = 1; i < packed.offsets.size(); ++i) {
    end = std::transform(packed.ids.data() + packed.offsets[i - 1],
                         packed.ids.data() + packed.offsets[i], end,
                         [](tokenizer::TokenId id) { return static_cast<Id>(id); });
    if (end_id) *end++ = static_cast<Id>(*end_id);
    offsets[i] = end - ids;
  }
}

// The ids as a shard stores them: never truncated or padded, with `end_id` after each document, and
// in an unsigned `dtype` that the caller has chosen to fit.
PackedTensors tokenize_documents(const TokenizerPointer& holder, const at::Tensor& text,
                                 const at::Tensor& offsets, bool add_special_tokens,
                                 bool split_special_tokens, std::optional<int64_t> end_id,
                                 at::ScalarType dtype, int64_t threads) {
  check_packed_text(text, offsets);
  TORCH_CHECK_VALUE(dtype == at::kByte || dtype == at::kUInt16 || dtype == at::kUInt32,
                    "tokenize: expected uint8, uint16 or uint32 for dtype, but got ", dtype);
  TORCH_CHECK_VALUE(end_id.value_or(0) >= 0 && end_id.value_or(0) <= INT32_MAX,
                    "tokenize: expected end_id to be a token's id, but got ", *end_id);
  const tokenizer::EncodeOptions options{add_special_tokens, split_special_tokens, false};
  if (text.is_cuda()) {
    return tokenize_on_gpu(holder->engine, text, offsets, options, static_cast<int>(threads),
                           {dtype, end_id});
  }
  const auto packed =
      tokenize_on_cpu(holder->engine, text, offsets, options, static_cast<int>(threads));
  const int64_t count = std::ssize(packed->ids) + (end_id ? offsets.numel() - 1 : 0);
  const at::Tensor ids = at::empty({count}, dtype);
  const at::Tensor id_offsets = at::empty({offsets.numel()}, at::kLong);
  auto* edges = id_offsets.mutable_data_ptr<int64_t>();
  if (dtype == at::kByte) {
    store_documents(*packed, end_id, ids.mutable_data_ptr<uint8_t>(), edges);
  } else if (dtype == at::kUInt16) {
    store_documents(*packed, end_id, ids.mutable_data_ptr<uint16_t>(), edges);
  } else {
    store_documents(*packed, end_id, ids.mutable_data_ptr<uint32_t>(), edges);
  }
  return {ids, id_offsets};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.class_<TokenizerHolder>("_Tokenizer")
      .def(torch::init<std::string, int64_t>())
      // torch's schema checker tries to iterate over any argument unless its length is 0.
      .def("__len__", [](const TokenizerPointer& /*self*/) -> int64_t { return 0; })
      .def("__eq__", [](const TokenizerPointer& self,
                        const TokenizerPointer& other) { return self == other; })
      // The fields of the fake object that torch.compile traces with.
      .def("__obj_flatten__",
           [](const TokenizerPointer& self) {
             return std::make_tuple(
                 std::make_tuple(std::string("cache_bytes"), std::get<1>(self->state)));
           })
      .def("cache_stats",
           [](const TokenizerPointer& self, std::optional<int64_t> gpu) {
             c10::Dict<std::string, int64_t> stats;
             for (const auto& [name, count] : named_stats(self->engine, gpu))
               stats.insert(name, count);
             return stats;
           })
      .def("drop_scratches", [](const TokenizerPointer& self) { self->engine.drop_scratches(); })
      .def_pickle([](const TokenizerPointer& self) { return self->state; },
                  [](const TokenizerHolder::State& state) {
                    return c10::make_intrusive<TokenizerHolder>(std::get<0>(state),
                                                                std::get<1>(state));
                  });
  library.def(
      "tokenize(__torch__.torch.classes.hotops._Tokenizer tokenizer, Tensor text, Tensor offsets, "
      "bool add_special_tokens=True, bool split_special_tokens=False) -> (Tensor, Tensor)");
  // Registered for all devices, so that the others get our error message, not the dispatcher's.
  library.impl("tokenize", c10::DispatchKey::CompositeExplicitAutograd, &tokenize);
  library.def(
      "_tokenize_documents(__torch__.torch.classes.hotops._Tokenizer tokenizer, Tensor text, "
      "Tensor offsets, bool add_special_tokens, bool split_special_tokens, int? end_id, "
      "ScalarType dtype, int threads) -> (Tensor, Tensor)");
  library.impl("_tokenize_documents", c10::DispatchKey::CompositeExplicitAutograd,
               &tokenize_documents);
}

}  // namespace hotops::ops
