#pragma once

#include <pybind11/pybind11.h>

namespace hotops::bindings {

void bind_fp8(pybind11::module_& parent);
void bind_ngram(pybind11::module_& module);
void bind_nn(pybind11::module_& module);
void bind_pq(pybind11::module_& module);
void bind_token_runs(pybind11::module_& module);
void bind_sublayer(pybind11::module_& module);
void bind_optim(pybind11::module_& module);
void bind_tokenizer(pybind11::module_& module);
void bind_trainer(pybind11::module_& module);

}  // namespace hotops::bindings
