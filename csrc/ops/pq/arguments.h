// Checks the PQ ops' tensors, and turns them into the core's views.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <utility>

#include "core/pq/cells.h"
#include "core/pq/flat.h"
#include "core/pq/views.h"
#include "ops/common/device.h"

namespace hotops::ops {

// Keeps the indices of all m * k * k table entries within 32 bits.
constexpr int64_t kMaxSubspaces = 1 << 15;

void check_range(const char* op, const char* name, int64_t value, int64_t lowest, int64_t highest);

// Both return a contiguous tensor. They resolve a lazy negation themselves, because PqIndex calls
// them without going through the dispatcher.
at::Tensor checked_codewords(const char* op, const at::Tensor& codewords);
at::Tensor checked_codes(const char* op, const char* name, const at::Tensor& codes, int64_t m,
                         int64_t k, const at::Tensor& neighbour);

pq::Rows checked_rows(const char* op, const at::Tensor& rows, const at::Tensor& codewords);

// Vectors for k-means, made contiguous and of the given dtype.
at::Tensor checked_matrix(const char* op, const char* name, const at::Tensor& matrix,
                          at::ScalarType type = at::kFloat);

// Where `valid` [rows, columns] is false, raises on the CPU, and trips an assertion on the GPU.
void check_values(const at::Tensor& valid, const std::string& expectation);

pq::Codewords codewords_view(const at::Tensor& codewords);
pq::Codes codes_view(const at::Tensor& codes);
pq::Vectors vectors_view(const at::Tensor& matrix);

template <class Step>
void for_each_cell(const at::Tensor& neighbour, const Step& step, int64_t rows, int64_t columns,
                   int workers = at::get_num_threads()) {
  const auto width = static_cast<int>(columns);
  if (neighbour.is_cpu()) return pq::for_each_cell_cpu(step, rows, width, workers);
  on_gpu(neighbour,
         [&](auto stream) { pq::for_each_cell_cuda(step, rows, width, workers, stream); });
}

// One function serves both devices. Nothing in PQ has a gradient.
template <class Kernel>
void define_pq_op(torch::Library& library, const std::string& schema, Kernel kernel) {
  const std::string name = schema.substr(0, schema.find('('));
  std::vector<at::Tag> tags;
  if (!name.starts_with('_')) tags.push_back(at::Tag::pt2_compliant_tag);
  library.def(schema.c_str(), std::as_const(tags));
  library.impl(name.c_str(), c10::DispatchKey::CPU, kernel);
  library.impl(name.c_str(), c10::DispatchKey::CUDA, kernel);
  library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace hotops::ops
