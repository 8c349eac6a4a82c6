// The loop over a source's small chunks. In Python it would cost several times their copies.
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <pybind11/numpy.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "ops/pq/staging.h"

namespace hotops::bindings {
namespace {

namespace py = pybind11;

// Appends rows to a contiguous array or tensor. They are only copied at `flush`, all at once.
class ChunkJoiner {
 public:
  ChunkJoiner(const py::object& buffer, int64_t filled) : filled_(filled) {
    if (THPVariable_Check(buffer.ptr())) {
      target_ = THPVariable_Unpack(buffer.ptr());
      TORCH_CHECK(target_.dim() == 2 && target_.is_contiguous(), "expected a contiguous table");
      width_ = target_.size(1);
    } else {
      auto array = buffer.cast<py::array>();
      TORCH_CHECK(array.ndim() == 2 && (array.flags() & py::array::c_style) != 0,
                  "expected a contiguous table");
      array_dtype_ = array.dtype();
      width_ = array.shape(1);
      target_ = at::from_blob(array.mutable_data(), {array.shape(0), width_ * array.itemsize()},
                              at::TensorOptions(at::kByte));
    }
    row_bytes_ = target_.size(1) * target_.element_size();
  }

  int64_t filled() const { return filled_; }

  // False if the chunk is not of the buffer's kind, dtype and width, or has too many rows.
  bool append(const py::object& chunk, int64_t most_rows) {
    most_rows = std::min(most_rows, target_.size(0) - filled_);
    if (array_dtype_) {
      return py::isinstance<py::array>(chunk) &&
             append_array(py::reinterpret_borrow<py::array>(chunk), most_rows);
    }
    return THPVariable_Check(chunk.ptr()) &&
           append_tensor(THPVariable_Unpack(chunk.ptr()), most_rows);
  }

  void flush() {
    ops::stage_pieces(target_, pieces_);
    if (tensor_rows_ > 0) {
      const c10::NoGradGuard no_grad;
      at::Tensor rows = target_.narrow(0, filled_ - tensor_rows_, tensor_rows_);
      if (tensors_.size() == 1) {
        rows.copy_(tensors_.front());
      } else {
        at::cat_out(rows, tensors_);
      }
    }
    pieces_.clear();
    arrays_.clear();
    tensors_.clear();
    tensor_rows_ = 0;
  }

 private:
  bool append_array(py::array chunk, int64_t most_rows) {
    if (chunk.ndim() != 2 || chunk.shape(1) != width_ || chunk.shape(0) > most_rows) return false;
    if (!chunk.dtype().equal(*array_dtype_)) return false;
    if ((chunk.flags() & py::array::c_style) == 0) chunk = chunk.attr("copy")();
    add_piece(chunk.data(), chunk.shape(0));
    arrays_.push_back(std::move(chunk));
    return true;
  }

  bool append_tensor(const at::Tensor& chunk, int64_t most_rows) {
    if (chunk.layout() != at::kStrided || chunk.is_nested() || chunk.dim() != 2 ||
        chunk.size(1) != width_ || chunk.size(0) > most_rows || chunk.dtype() != target_.dtype() ||
        chunk.device() != target_.device()) {
      return false;
    }
    if (chunk.is_cpu()) {
      tensors_.push_back(chunk.is_neg() ? chunk.resolve_neg().contiguous() : chunk.contiguous());
      const void* data = tensors_.back().const_data_ptr();
      TORCH_CHECK_TYPE(data != nullptr || chunk.numel() == 0,
                       "expected each chunk to be a tensor with memory of its own");
      add_piece(data, chunk.size(0));
    } else {
      tensors_.push_back(chunk);
      tensor_rows_ += chunk.size(0);
      filled_ += chunk.size(0);
    }
    return true;
  }

  void add_piece(const void* data, int64_t rows) {
    if (rows == 0) return;
    pieces_.push_back({static_cast<const char*>(data), filled_ * row_bytes_, rows * row_bytes_});
    filled_ += rows;
  }

  at::Tensor target_;
  std::optional<py::dtype> array_dtype_;
  int64_t width_ = 0;
  int64_t row_bytes_ = 0;
  int64_t filled_;
  std::vector<ops::StagedPiece> pieces_;
  // The chunks that wait for `flush`, and how many of their rows are on a GPU.
  std::vector<py::array> arrays_;
  std::vector<at::Tensor> tensors_;
  int64_t tensor_rows_ = 0;
};

// Copies `chunk`, and those of `rest` while they suit, behind the `filled` rows of `buffer`.
// Returns the new row count, and a list that holds the chunk that did not suit, if there is one.
py::tuple join_chunks(const py::object& buffer, int64_t filled, py::object chunk,
                      const py::iterator& rest, int64_t most_rows, bool is_list) {
  // Bounds the bookkeeping for chunks of a few bytes, and keeps it in the cache.
  constexpr int64_t kMostWaiting = 8192;
  TORCH_CHECK(filled >= 0, "expected a row count, but got ", filled);
  ChunkJoiner joiner(buffer, filled);
  py::list ahead;
  for (int64_t count = 1; chunk; ++count) {
    if (!joiner.append(chunk, most_rows)) {
      TORCH_CHECK(count > 1, "expected the first chunk to suit the buffer");
      ahead.append(chunk);
      break;
    }
    if (!is_list || count % kMostWaiting == 0) joiner.flush();
    chunk = py::reinterpret_steal<py::object>(PyIter_Next(rest.ptr()));
    if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  }
  joiner.flush();
  return py::make_tuple(joiner.filled(), ahead);
}

}  // namespace

void bind_pq(pybind11::module_& module) { module.def("join_chunks", &join_chunks); }

}  // namespace hotops::bindings
