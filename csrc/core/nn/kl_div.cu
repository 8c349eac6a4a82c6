// Kullback-Leibler and Jensen-Shannon divergences. One kernel serves both passes: it reads both
// models' logits once, and writes the student's gradient if asked.
#include "core/nn/kl_div.h"

#include "core/nn/logit_row.cuh"

namespace hotops::nn {
namespace {

// In the notation of kl_div.h.
template <int M>
struct LogRatios {
  Floats<M> student;  // log(s / m), or log(s / t) at the ends of beta's range
  Floats<M> teacher;  // log(t / m), or log(t / s)
};

template <class T, int M>
__device__ LogRatios<M> log_ratios(const KlDiv& problem, const Floats<M>& log_s,
                                   const Floats<M>& log_t) {
  const Floats<M> gap = generate<M>([&](int i) { return log_s[i] - log_t[i]; });
  if (problem.teacher_share == 0.f || problem.student_share == 0.f) {
    return {gap, generate<M>([&](int i) { return -gap[i]; })};
  }
  // log(max(s, t) / m), which cannot overflow.
  const Floats<M> larger = generate<M>([&](int i) {
    const float ratio = exp_for<T>(-fabsf(gap[i]));
    const float mixture = gap[i] >= 0.f ? problem.student_share + problem.teacher_share * ratio
                                        : problem.teacher_share + problem.student_share * ratio;
    return std::is_same_v<T, float> ? -logf(mixture) : -__logf(mixture);
  });
  return {generate<M>([&](int i) { return larger[i] + fminf(gap[i], 0.f); }),
          generate<M>([&](int i) { return larger[i] - fmaxf(gap[i], 0.f); })};
}

template <class T, bool kStaged>
__global__ void __launch_bounds__(kMaxGroupBlock)
    kl_div_kernel(const __grid_constant__ KlDiv problem, RowLayout layout) {
  using Row = LogitRow<T, kStaged>;
  const ThreadGroup group(layout);
  const RowSpan<Row::N> span(layout, group, Row::start(problem.student, group.row), layout.width);
  Row student(problem.student, group.row, span);
  Row teacher(problem.teacher, group.row, span, staged_bytes(layout));
  const bool counts = problem.mask[group.row];
  RowReducer reducer(layout.cluster);
  await_copies<0>();

  const Floats<2> maxima =
      reducer.reduce<Max>(Floats<2>{student.local_max(span), teacher.local_max(span)});
  student.set_max(maxima[0]);
  teacher.set_max(maxima[1]);

  Floats<2> totals{};
  span.for_each([&]<int M>(Position<M> at) {
    const auto exp_sum = [&](const Row& row) {
      const Floats<M> u = row.u(at);
      return sum_of(generate<M>([&](int i) { return exp_for<T>(row.shifted(u[i])); }));
    };
    totals[0] += exp_sum(student);
    totals[1] += exp_sum(teacher);
  });
  totals = reducer.reduce<Sum>(totals);
  const Floats<2> log_totals{logf(totals[0]), logf(totals[1])};
  const auto log_softmax = [&]<int M>(const Row& row, const Floats<M>& u, float log_total) {
    return generate<M>([&](int i) { return row.shifted(u[i]) - log_total; });
  };

  Floats<2> divergences{};  // the expectations of the two log ratios, under s and under t
  float entropy = 0.f;
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> log_s = log_softmax(student, student.u(at), log_totals[0]);
    const Floats<M> log_t = log_softmax(teacher, teacher.u(at), log_totals[1]);
    const LogRatios<M> ratios = log_ratios<T>(problem, log_s, log_t);
    const auto expectation = [](const Floats<M>& log_p, const Floats<M>& values) {
      return sum_of(
          generate<M>([&](int i) { return times_probability(exp_for<T>(log_p[i]), values[i]); }));
    };
    divergences[0] += expectation(log_s, ratios.student);
    divergences[1] += expectation(log_t, ratios.teacher);
    entropy -= expectation(log_s, log_s);
  });
  divergences = reducer.reduce<Sum>(divergences);
  if (problem.entropy != nullptr || problem.gradient.entropy_upstream != nullptr) {
    entropy = reducer.reduce<Sum>(entropy);
  }

  const bool is_forward = problem.teacher_share == 0.f;
  const bool is_reverse = problem.student_share == 0.f;
  if (group.is_leader()) {
    const float mixed =
        problem.student_share * divergences[0] + problem.teacher_share * divergences[1];
    const float divergence = is_forward ? divergences[1] : is_reverse ? divergences[0] : mixed;
    problem.divergence[group.row] = counts ? divergence : 0.f;
    if (problem.entropy != nullptr) problem.entropy[group.row] = counts ? entropy : 0.f;
  }
  if (problem.gradient.values == nullptr) return;

  const GradientRow<T> out(problem.gradient, group.row);
  if (!counts) return out.zero(span);
  const float upstream = out.upstream * (is_reverse ? 1.f : problem.student_share);
  span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> u = student.u(at);
    const Floats<M> log_s = log_softmax(student, u, log_totals[0]);
    const Floats<M> log_t = log_softmax(teacher, teacher.u(at), log_totals[1]);
    const Floats<M> s = generate<M>([&](int i) { return exp_for<T>(log_s[i]); });
    Floats<M> gradient;
    if (is_forward) {
      gradient = generate<M>([&](int i) { return upstream * (s[i] - exp_for<T>(log_t[i])); });
    } else {
      const Floats<M> ratio = log_ratios<T>(problem, log_s, log_t).student;
      gradient = generate<M>(
          [&](int i) { return upstream * times_probability(s[i], ratio[i] - divergences[0]); });
    }
    if (problem.gradient.entropy_upstream != nullptr) {
      gradient = generate<M>([&](int i) {
        return gradient[i] - out.entropy_upstream * times_probability(s[i], log_s[i] + entropy);
      });
    }
    store(out.values + at.column,
          generate<M>([&](int i) { return gradient[i] * student.slope(u[i]); }));
  });
}

}  // namespace

void kl_div_cuda(const KlDiv& problem, Stream stream) {
  dispatch(problem.student.values.type, [&]<class T>() {
    const RowPlan plan = plan_logit_rows<T>(problem.rows, problem.classes, 2);
    launch(plan.staged ? kl_div_kernel<T, true> : kl_div_kernel<T, false>, plan.shape, stream,
           problem, plan.layout);
  });
}

}  // namespace hotops::nn
