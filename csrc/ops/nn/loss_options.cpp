#include "ops/nn/loss_options.h"

#include <cmath>

namespace hotops::ops {

int64_t parse_reduction(const char* op, std::string_view reduction) {
  if (reduction == "elementwise_mean") reduction = "mean";  // torch's old name
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", op,
                    ": expected reduction to be 'mean', 'sum' or 'none', but got '", reduction,
                    "'");
  if (reduction == "none") return at::Reduction::None;
  return reduction == "mean" ? at::Reduction::Mean : at::Reduction::Sum;
}

double parse_softcap(const char* op, const char* name, std::optional<double> softcap) {
  const double cap = softcap.value_or(0);
  TORCH_CHECK_VALUE(!softcap || (cap > 0 && std::isfinite(cap)), op, ": expected ", name,
                    " to be None or finite and above 0, but got ", cap);
  return cap;
}

LossOptions LossOptions::parse(const char* op, std::string_view reduction, int64_t ignore_index,
                               double label_smoothing, double z_loss,
                               std::optional<double> softcap) {
  const int64_t code = parse_reduction(op, reduction);
  TORCH_CHECK(label_smoothing >= 0 && label_smoothing <= 1, op,
              ": expected label_smoothing between 0 and 1, but got ", label_smoothing);
  TORCH_CHECK_VALUE(z_loss >= 0 && std::isfinite(z_loss), op,
                    ": expected a finite z_loss of 0 or more, but got ", z_loss);
  return {code, ignore_index, label_smoothing, z_loss, parse_softcap(op, "softcap", softcap)};
}

void LossOptions::save(AutogradContext* context) const {
  auto& data = context->saved_data;
  data["reduction"] = reduction;
  data["ignore_index"] = ignore_index;
  data["label_smoothing"] = label_smoothing;
  data["z_loss"] = z_loss;
  data["softcap"] = softcap;
}

LossOptions LossOptions::saved(AutogradContext* context) {
  auto& data = context->saved_data;
  return {data["reduction"].toInt(), data["ignore_index"].toInt(),
          data["label_smoothing"].toDouble(), data["z_loss"].toDouble(),
          data["softcap"].toDouble()};
}

}  // namespace hotops::ops
