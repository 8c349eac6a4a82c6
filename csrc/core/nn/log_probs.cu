// Log-probabilities and entropies. One kernel serves both passes: it reads the logits once, and
// writes their gradient if asked.
#include "core/nn/log_probs.h"

#include <cassert>

#include "core/nn/logit_row.cuh"

namespace hotops::nn {
namespace {

template <class T, bool kStaged>
__global__ void __launch_bounds__(kMaxGroupBlock)
    log_probs_kernel(const __grid_constant__ LogProbs problem, RowLayout layout) {
  using Row = LogitRow<T, kStaged>;
  const ThreadGroup group(layout);
  const T* const start = Row::start(problem.logits, group.row);
  const RowSpan<Row::N> span(layout, group, start, layout.width);
  Row row(problem.logits, group.row, span);

  const int64_t label = problem.targets[group.row];
  const bool ignored = label == problem.ignore_index;
  const bool in_range = label >= 0 && label < problem.classes;
  assert((ignored || in_range || !group.is_leader()) &&
         "hotops linear_log_probs: a target is out of range");
  const int target = in_range ? static_cast<int>(label) : 0;
  const float target_logit = group.active ? static_cast<float>(start[target]) : 0.f;
  RowReducer reducer(layout.cluster);
  await_copies<0>();

  // The target's logit joins the reduction so that all threads have read it before one writes.
  row.set_max(reducer.reduce<Max>(fmaxf(row.local_max(span), target_logit)));
  const float target_u = row.u(Floats<1>{target_logit})[0];
  const float target_shifted = row.shifted(target_u);

  // With d = z - max and e = exp(d). The first sum leaves the target out, so that 1 - p[t] keeps
  // its precision when p[t] is nearly 1.
  Floats<2> sums{};   // of the other classes' e, and of e d
  Floats<2> extra{};  // of u, and of e^2
  float ahead = 0.f;  // the classes that argmax prefers to the target
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> u = row.u(at);
    const int hit = target - at.column;
    Floats<M> e = generate<M>([&](int i) { return exp_for<T>(row.shifted(u[i])); });
    sums[1] +=
        sum_of(generate<M>([&](int i) { return times_probability(e[i], row.shifted(u[i])); }));
    if (problem.statistics != nullptr) {
      extra[0] += sum_of(u);
      extra[1] += sum_of(generate<M>([&](int i) { return e[i] * e[i]; }));
      ahead += sum_of(generate<M>(
          [&](int i) { return (i < hit ? u[i] >= target_u : u[i] > target_u) ? 1.f : 0.f; }));
    }
    if (static_cast<unsigned>(hit) < M) {
      e = generate<M>([&](int i) { return i == hit ? 0.f : e[i]; });
    }
    sums[0] += sum_of(e);
  });
  sums = reducer.reduce<Sum>(sums);
  if (problem.statistics != nullptr) {
    extra = reducer.reduce<Sum>(extra);
    ahead = reducer.reduce<Sum>(ahead);
  }

  const float total = sums[0] + exp_for<T>(target_shifted);
  const float mean_shifted = sums[1] / total;
  if (group.is_leader()) {
    const float log_total = target_shifted == 0.f ? log1pf(sums[0]) : logf(total);
    const auto write = [&](float* results, int64_t index, float value) {
      if (results != nullptr) results[index] = ignored ? 0.f : value;
    };
    write(problem.log_probs, group.row, target_shifted - log_total);
    write(problem.entropy, group.row, log_total - mean_shifted);
    const int64_t first = group.row * kTokenStatistics;
    write(problem.statistics, first, ahead == 0.f && !isnan(total) ? 1.f : 0.f);
    write(problem.statistics, first + 1, row.z(extra[0] / static_cast<float>(problem.classes)));
    write(problem.statistics, first + 2, logf(extra[1]) - 2.f * log_total);
    write(problem.statistics, first + 3, target_shifted - log_total);
  }
  if (problem.gradient.values == nullptr) return;

  const GradientRow<T> out(problem.gradient, group.row);
  if (ignored) return out.zero(span);
  const float inverse_total = 1.f / total;
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> u = row.u(at);
    const int hit = target - at.column;
    store(out.values + at.column, generate<M>([&](int i) {
            const float d = row.shifted(u[i]);
            const float e = exp_for<T>(d);
            const float through_entropy = times_probability(e, mean_shifted - d);
            return (out.upstream * (i == hit ? sums[0] : -e) +
                    out.entropy_upstream * through_entropy) *
                   (inverse_total * row.slope(u[i]));
          }));
  });
}

}  // namespace

void log_probs_cuda(const LogProbs& problem, Stream stream) {
  dispatch(problem.logits.values.type, [&]<class T>() {
    const RowPlan plan = plan_logit_rows<T>(problem.rows, problem.classes, 1);
    launch(plan.staged ? log_probs_kernel<T, true> : log_probs_kernel<T, false>, plan.shape, stream,
           problem, plan.layout);
  });
}

}  // namespace hotops::nn
