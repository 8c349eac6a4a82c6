#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "core/tokenizer/text/text.h"

namespace hotops::bindings {

// Both types are immutable, so their storage can be read without the GIL.
inline tokenizer::Text borrow_text(pybind11::handle handle,
                                   std::optional<size_t> index = std::nullopt) {
  PyObject* object = handle.ptr();
  if (PyBytes_Check(object)) {
    return std::string_view(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
  }
  if (!PyUnicode_Check(object)) {
    throw pybind11::type_error((index ? "text " + std::to_string(*index) : "text") +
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

}  // namespace hotops::bindings
