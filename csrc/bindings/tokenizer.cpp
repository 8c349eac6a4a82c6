#include "core/tokenizer/tokenizer.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "core/ngram/compress_vocab.h"
#include "core/tokenizer/loader/tokenizer_json.h"

namespace hotops::bindings {
namespace {

namespace py = pybind11;
using tokenizer::PackedIds;
using tokenizer::Text;
using tokenizer::TokenId;
using tokenizer::Tokenizer;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Both types are immutable, so their storage can be read without the GIL.
Text borrow_text(py::handle handle, std::optional<size_t> index = std::nullopt) {
  PyObject* object = handle.ptr();
  if (PyBytes_Check(object)) {
    return std::string_view(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
  }
  if (!PyUnicode_Check(object)) {
    throw py::type_error((index ? "text " + std::to_string(*index) : "text") +
                         ": expected str or bytes, got " + Py_TYPE(object)->tp_name);
  }
  // Before Python 3.12 this call also lays out a string that was made with the legacy API.
  const auto size = static_cast<size_t>(PyUnicode_GetLength(object));
  const void* data = PyUnicode_DATA(object);
  if (PyUnicode_IS_ASCII(object)) return std::string_view(static_cast<const char*>(data), size);
  switch (PyUnicode_KIND(object)) {
    case PyUnicode_1BYTE_KIND:
      return std::span(static_cast<const uint8_t*>(data), size);
    case PyUnicode_2BYTE_KIND:
      return std::span(static_cast<const uint16_t*>(data), size);
    default:
      return std::span(static_cast<const uint32_t*>(data), size);
  }
}

py::list encode(const Tokenizer& self, py::handle text, bool add_special_tokens,
                bool split_special_tokens) {
  const Text borrowed = borrow_text(text);
  tokenizer::Buffer<TokenId> ids;
  {
    const py::gil_scoped_release release;
    ids = self.encode(borrowed, {add_special_tokens, split_special_tokens});
  }
  py::list list(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, py::int_(ids.data()[i]).release().ptr());
  }
  return list;
}

// A tuple, because another thread could drop a string from a list while we read it.
py::tuple encode_packed(const Tokenizer& self, const py::tuple& texts, int threads,
                        bool add_special_tokens, bool split_special_tokens) {
  std::vector<Text> borrowed;
  borrowed.reserve(texts.size());
  for (const py::handle text : texts) borrowed.push_back(borrow_text(text, borrowed.size()));
  auto packed = std::make_unique<PackedIds>();
  {
    const py::gil_scoped_release release;
    *packed = self.encode_packed(borrowed, threads, {add_special_tokens, split_special_tokens});
  }
  const py::capsule owner(packed.get(), [](void* each) { delete static_cast<PackedIds*>(each); });
  const auto& [ids, offsets] = *packed.release();
  return py::make_tuple(py::array_t<TokenId>(std::ssize(ids), ids.data(), owner),
                        py::array_t<int64_t>(std::ssize(offsets), offsets.data(), owner));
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
      .def("decode",
           [](const Tokenizer& self, const py::array_t<int64_t, py::array::c_style>& ids,
              bool skip_special_tokens) {
             const std::vector<int64_t> copy(ids.data(), ids.data() + ids.size());
             const py::gil_scoped_release release;
             return self.detokenizer().decode(copy, skip_special_tokens);
           })
      .def("vocab_size", [](const Tokenizer& self) { return self.detokenizer().vocabulary.size(); })
      .def("token_to_id",
           [](const Tokenizer& self, const std::string& token) {
             return self.detokenizer().vocabulary.id_of(token);
           })
      .def("id_to_token", [](const Tokenizer& self, int64_t id) {
        return self.detokenizer().vocabulary.token_of(id);
      });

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
