#pragma once

#include <pybind11/pybind11.h>

namespace hotops::bindings {

void bind_token_runs(pybind11::module_& module);

}  // namespace hotops::bindings
