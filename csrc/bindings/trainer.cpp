#include <pybind11/stl.h>

#include <chrono>

#include "bindings/bindings.h"
#include "bindings/text.h"
#include "core/tokenizer/trainer/bpe_trainer.h"

namespace hotops::bindings {
namespace {

namespace py = pybind11;
using tokenizer::BpeTrainer;

// Lets Python see Ctrl-C and show progress, but seldom: taking the GIL can mean a wait.
class PythonProgress {
 public:
  explicit PythonProgress(py::handle show = {}) : show_(show) {}

  void operator()(int64_t merges) const {
    if (Clock::now() < due_) return;
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (show_) show_(merges);
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};

  py::handle show_;
  mutable Clock::time_point due_ = Clock::now();
};

// A tuple, because another thread could drop a string from a list while we read it.
void add(BpeTrainer& self, const py::tuple& texts) {
  std::vector<tokenizer::Text> borrowed;
  borrowed.reserve(texts.size());
  for (const py::handle text : texts) {
    borrowed.push_back(borrow_text(text, self.texts_seen() + borrowed.size()));
  }
  const py::gil_scoped_release release;
  self.add(borrowed, PythonProgress());
}

}  // namespace

void bind_trainer(py::module_& module) {
  py::class_<BpeTrainer>(module, "BpeTrainer")
      .def(py::init([](int64_t vocab_size, std::vector<std::string> special_tokens,
                       int64_t min_frequency, int threads, std::string pattern) {
             return BpeTrainer({vocab_size, std::move(special_tokens), min_frequency, threads,
                                std::move(pattern)});
           }),
           py::arg(), py::arg(), py::arg(), py::arg(), py::arg("pattern") = "")
      .def("add", &add)
      .def("max_merges", [](const BpeTrainer& self) { return self.max_merges(); })
      .def("finish", [](BpeTrainer& self, const py::function& show) {
        const py::gil_scoped_release release;
        return self.finish(PythonProgress(show));
      });
}

}  // namespace hotops::bindings
