#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cerrno>
#include <filesystem>
#include <tuple>

#include "bindings/bindings.h"
#include "core/data/run_reader.h"

namespace hotops::bindings {
namespace {

namespace py = pybind11;

using ArrayFields = std::tuple<std::string, int64_t, int64_t>;
// The shards, the bytes of a token, the vocabulary's size, and the rest of a MixedStream.
using StreamFields = std::tuple<std::vector<std::pair<ArrayFields, ArrayFields>>, int, int64_t,
                                int64_t, int64_t, int64_t>;

data::RunReader make_run_reader(const std::vector<StreamFields>& fields, int64_t run_length) {
  const auto array_file = [](const ArrayFields& array) {
    return data::ArrayFile{std::get<0>(array), std::get<1>(array), std::get<2>(array)};
  };
  std::vector<data::MixedStream> streams;
  streams.reserve(fields.size());
  for (const auto& [shards, token_bytes, vocab_size, first_run, runs, runs_an_epoch] : fields) {
    std::vector<data::ShardFiles> files;
    files.reserve(shards.size());
    for (const auto& [tokens, offsets] : shards) {
      files.push_back({array_file(tokens), array_file(offsets)});
    }
    streams.push_back(
        {std::make_shared<data::TokenStream>(std::move(files), token_bytes, vocab_size), first_run,
         runs, runs_an_epoch});
  }
  return {std::move(streams), run_length};
}

void read_runs(const data::RunReader& self, const std::vector<data::Places>& places,
               std::optional<uint64_t> seed, uint64_t epoch,
               py::array_t<int64_t, py::array::c_style> out) {
  const std::span<int64_t> elements(out.mutable_data(), out.size());
  try {
    const py::gil_scoped_release release;
    self.read(places, seed ? std::optional(data::Shuffle{*seed, epoch}) : std::nullopt, elements);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    throw py::error_already_set();
  }
}

}  // namespace

void bind_token_runs(py::module_& module) {
  py::class_<data::RunReader>(module, "RunReader")
      .def(py::init(&make_run_reader))
      .def("read", &read_runs, py::arg(), py::arg(), py::arg(), py::arg().noconvert());
}

}  // namespace hotops::bindings
