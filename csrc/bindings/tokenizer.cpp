#include "core/tokenizer/tokenizer.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "bindings/text.h"
#include "core/ngram/compress_vocab.h"
#include "core/tokenizer/loader/tokenizer_json.h"
#include "ops/tokenizer/on_gpu.h"
#include "ops/tokenizer/stats.h"

namespace hotops::bindings {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;
using tokenizer::EncodeOptions;
using tokenizer::PackedIds;
using tokenizer::Text;
using tokenizer::TokenId;
using tokenizer::Tokenizer;
using SharedIds = std::shared_ptr<PackedIds>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A new reference. Lists share one int for each id, as making it would cost more than finding the
// id did. The GIL guards the table, and its ints are never freed.
PyObject* shared_int(TokenId id) {
  static std::array<PyObject*, 1 << 19> ints;
  if (static_cast<size_t>(id) >= ints.size()) return py::int_(id).release().ptr();
  if (ints[id] == nullptr) ints[id] = py::int_(id).release().ptr();
  return Py_NewRef(ints[id]);
}

py::list list_of(std::span<const TokenId> ids) {
  py::list list(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) PyList_SET_ITEM(list.ptr(), i, shared_int(ids[i]));
  return list;
}

py::list encode(const Tokenizer& self, py::handle text, int threads, bool add_special_tokens,
                bool split_special_tokens) {
  const Text borrowed = borrow_text(text);
  tokenizer::Buffer<TokenId> ids;
  {
    const py::gil_scoped_release release;
    ids = self.encode(borrowed, {add_special_tokens, split_special_tokens}, threads);
  }
  return list_of(ids.items());
}

// A tuple, because another thread could drop a string from a list while we read it.
std::vector<Text> borrow_texts(const py::tuple& texts) {
  std::vector<Text> borrowed;
  borrowed.reserve(texts.size());
  for (const py::handle text : texts) borrowed.push_back(borrow_text(text, borrowed.size()));
  return borrowed;
}

SharedIds pack(const Tokenizer& self, const py::tuple& texts, int threads,
               const EncodeOptions& options) {
  const std::vector<Text> borrowed = borrow_texts(texts);
  const py::gil_scoped_release release;
  return self.encode_shared(borrowed, threads, options);
}

py::list encode_lists(const Tokenizer& self, const py::tuple& texts, int threads,
                      bool add_special_tokens, bool split_special_tokens, bool file_lengths) {
  const SharedIds packed =
      pack(self, texts, threads, {add_special_tokens, split_special_tokens, file_lengths});
  const auto& [ids, offsets] = *packed;
  py::list lists(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    lists[i] = list_of(ids.items().subspan(offsets[i], offsets[i + 1] - offsets[i]));
  }
  return lists;
}

py::tuple encode_packed(const Tokenizer& self, const py::tuple& texts, int threads,
                        bool add_special_tokens, bool split_special_tokens, bool file_lengths) {
  auto packed = std::make_unique<SharedIds>(
      pack(self, texts, threads, {add_special_tokens, split_special_tokens, file_lengths}));
  const py::capsule owner(packed.get(), [](void* each) { delete static_cast<SharedIds*>(each); });
  const auto& [ids, offsets] = **packed.release();
  return py::make_tuple(py::array_t<TokenId>(std::ssize(ids), ids.data(), owner),
                        py::array_t<int64_t>(std::ssize(offsets), offsets.data(), owner));
}

ops::PackedTensors encode_on_gpu(const Tokenizer& self, const py::tuple& texts, at::Device device,
                                 int threads, bool add_special_tokens, bool split_special_tokens,
                                 bool file_lengths) {
  return torch::wrap_pybind_function_no_gil(ops::upload_and_tokenize)(
      self, borrow_texts(texts), device, {add_special_tokens, split_special_tokens, file_lengths},
      threads);
}

py::tuple trace(const Tokenizer& self, py::handle text, bool split_special_tokens) {
  const Text borrowed = borrow_text(text);
  tokenizer::Trace trace;
  {
    const py::gil_scoped_release release;
    trace = self.trace(borrowed, split_special_tokens);
  }
  return py::make_tuple(trace.ids, trace.tokens, trace.offsets, trace.words);
}

py::dict vocab(const Tokenizer& self, bool with_added) {
  py::dict ids;
  const auto add = [&](std::string_view token, TokenId id) { ids[py::str(token)] = id; };
  self.detokenizer().model_tokens->for_each(add);
  if (with_added) self.detokenizer().added_tokens.for_each(add);
  return ids;
}

py::dict cache_stats(const Tokenizer& self, std::optional<int64_t> gpu) {
  py::dict stats;
  for (const auto& [name, count] : ops::named_stats(self, gpu)) stats[name] = count;
  return stats;
}

// The keys of these two are the arguments of `tokenizers`' enable_truncation and enable_padding.
py::dict as_dict(const tokenizer::Truncation& truncation) {
  constexpr std::array kStrategies{"longest_first", "only_first", "only_second"};
  return py::dict("max_length"_a = truncation.length, "stride"_a = truncation.stride,
                  "strategy"_a = kStrategies[static_cast<size_t>(truncation.strategy)],
                  "direction"_a = truncation.drops_left ? "left" : "right");
}

py::dict as_dict(const tokenizer::Padding& padding) {
  return py::dict("direction"_a = padding.on_left ? "left" : "right", "pad_id"_a = padding.id,
                  "pad_type_id"_a = padding.type_id, "pad_token"_a = padding.token,
                  "length"_a = padding.length, "pad_to_multiple_of"_a = padding.multiple);
}

py::tuple parse_post_processor(std::string_view json) {
  const tokenizer::PostProcessor parsed = tokenizer::parse_post_processor(json);
  return py::make_tuple(parsed.trims, parsed.truncation ? as_dict(*parsed.truncation) : py::dict(),
                        parsed.padding ? as_dict(*parsed.padding) : py::dict());
}

py::list parse_template(std::string_view json, bool is_pair, bool with_special) {
  py::list slots;
  for (const tokenizer::Slot& slot : tokenizer::parse_template(json, is_pair, with_special)) {
    slots.append(slot.is_special() ? py::dict("id"_a = slot.id, "token"_a = slot.token,
                                              "type_id"_a = slot.type_id)
                                   : py::dict("index"_a = slot.text, "type_id"_a = slot.type_id,
                                              "overflow_type_id"_a = slot.overflow_type_id));
  }
  return slots;
}

}  // namespace

void bind_tokenizer(py::module_& module) {
  py::class_<Tokenizer>(module, "Tokenizer")
      .def(py::init([](std::string_view json, size_t cache_bytes) {
        const py::gil_scoped_release release;
        return std::make_unique<Tokenizer>(json, cache_bytes);
      }))
      .def("encode", &encode)
      .def("encode_packed", &encode_packed)
      .def("encode_on_gpu", &encode_on_gpu)
      .def("encode_lists", &encode_lists)
      .def("trace", &trace)
      .def("vocab", &vocab)
      // Lambdas, because pybind11 would pass None as a null `this` to a method without arguments.
      .def("settings", [](const Tokenizer& self) { return self.settings(); })
      .def("cache_stats", &cache_stats)
      .def("drop_scratches", [](Tokenizer& self) { self.drop_scratches(); })
      .def("decode",
           [](const Tokenizer& self, const py::array_t<int64_t, py::array::c_style>& ids,
              bool skip_special_tokens) {
             const std::vector<int64_t> copy(ids.data(), ids.data() + ids.size());
             const py::gil_scoped_release release;
             return self.detokenizer().decode(copy, skip_special_tokens);
           })
      .def("vocab_size", [](const Tokenizer& self) { return self.detokenizer().size(); })
      .def("token_to_id", [](const Tokenizer& self,
                             const std::string& token) { return self.detokenizer().id_of(token); })
      .def("id_to_token",
           [](const Tokenizer& self, int64_t id) { return self.detokenizer().token_of(id); });

  module.def("parse_post_processor", &parse_post_processor);
  module.def("parse_template", &parse_template);
  module.def(
      "dense_token_map",
      [](std::string_view json) {
        return ngram::dense_token_map(tokenizer::read_detokenizer(json));
      },
      WithoutGil());
  module.def(
      "hashed_token_map",
      [](std::string_view json, int bits) {
        return ngram::hashed_token_map(tokenizer::read_detokenizer(json), bits);
      },
      WithoutGil());
}

}  // namespace hotops::bindings
