// The options that all the cross-entropy ops share.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/common/routing.h"

namespace hotops::ops {

// An at::Reduction.
int64_t parse_reduction(const char* op, std::string_view reduction);

// 0 for none.
double parse_softcap(const char* op, const char* name, std::optional<double> softcap);

struct LossOptions {
  int64_t reduction;  // an at::Reduction
  int64_t ignore_index;
  double label_smoothing;
  double z_loss;
  double softcap;  // 0 for none

  static LossOptions parse(const char* op, std::string_view reduction, int64_t ignore_index,
                           double label_smoothing, double z_loss, std::optional<double> softcap);

  void save(AutogradContext* context) const;
  static LossOptions saved(AutogradContext* context);
};

// A schema has no structs, so the options travel one by one, after a helper op's other arguments.
inline constexpr const char* kLossOptionsSchema =
    "int reduction, int ignore_index, float label_smoothing, float z_loss, float softcap";

template <auto& kKernel, class... Arguments>
auto call_with_options(const char* name, const LossOptions& options, const Arguments&... others) {
  return call_helper<kKernel>(name, others..., options.reduction, options.ignore_index,
                              options.label_smoothing, options.z_loss, options.softcap);
}

}  // namespace hotops::ops
