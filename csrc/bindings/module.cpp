#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "core/common/portability.h"
#include "core/common/rebuild.h"

PYBIND11_MODULE(_C, module) {
  module.def("cpu_features", &hotops::cpu_features);
  module.def("set_portable_only", &hotops::set_portable_only);
  module.def("portable_only", &hotops::portable_only);
  module.def("set_cluster_limit", &hotops::set_cluster_limit);
  module.def("set_rebuild_command", &hotops::set_rebuild_command);
  hotops::bindings::bind_tokenizer(module);
  hotops::bindings::bind_trainer(module);
  hotops::bindings::bind_fp8(module);
  hotops::bindings::bind_ngram(module);
  hotops::bindings::bind_nn(module);
  hotops::bindings::bind_pq(module);
  hotops::bindings::bind_token_runs(module);
  hotops::bindings::bind_sublayer(module);
  hotops::bindings::bind_optim(module);
}
