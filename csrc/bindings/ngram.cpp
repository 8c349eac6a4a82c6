#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "ops/ngram/hash.h"

namespace hotops::bindings {

void bind_ngram(pybind11::module_& module) {
  module.def("ngram_hash", torch::wrap_pybind_function_no_gil(ops::ngram_hash));
}

}  // namespace hotops::bindings
