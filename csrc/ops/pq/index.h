// Finds the nearest of a fixed set of centres. It copies its inputs, which may then be changed.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <mutex>

#include "core/pq/dense.h"
#include "core/pq/tree.h"

namespace hotops::ops {

// [m, k, k]
at::Tensor pq_tables(const at::Tensor& codewords);

class PqIndex : public torch::CustomClassHolder {
 public:
  // `method` is "auto", "tree" or "dense". `max_bytes` limits the tree's bounds, or the dense
  // search's decoded vectors and scores.
  PqIndex(const at::Tensor& codewords, const at::Tensor& centers, std::string method,
          int64_t max_bytes);

  // Returns the labels and the distances.
  std::tuple<at::Tensor, at::Tensor> search(const at::Tensor& codes);

  std::string last_method() const {
    const std::lock_guard lock(mutex_);
    return last_method_;
  }

 private:
  pq::Leaves leaves();
  pq::Tree tree();
  pq::DenseCenters dense_centers();
  int64_t tree_bytes() const;
  bool tree_is_faster(const at::Tensor& codes);
  void search_tree(const pq::Search& search);
  void search_dense(const pq::Search& search);

  // A search changes the members below, and runs without the GIL.
  mutable std::mutex mutex_;
  at::Tensor host_codewords_;
  at::Tensor host_centers_;
  at::Tensor tables_;
  pq::Shape shape_{};
  std::string method_;
  std::string last_method_;
  int64_t max_bytes_;

  // Each of these groups is made when a search first needs it.
  at::Tensor ranked_tables_, ranks_, labels_, slot_codes_;
  bool has_bounds_ = false;  // in `ranked_tables_`
  at::Tensor half_codewords_, codeword_norms_, half_centers_, center_norms_;
  double half_scale_ = 1;
};

}  // namespace hotops::ops
