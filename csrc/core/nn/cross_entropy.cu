// Cross-entropy. The forward pass reads the logits once, and the backward pass reads them again
// and writes the gradient. Overwriting does both from one read. Ignored rows are never read.
#include "core/nn/cross_entropy.h"

#include <cassert>

#include "core/common/row_team.cuh"

namespace hotops::nn {
namespace {

__device__ float target_weight(const CrossEntropy& problem, int64_t target) {
  if (target == problem.ignore_index || target < 0 || target >= problem.classes) return 0.f;
  return problem.class_weights == nullptr ? 1.f : problem.class_weights[target];
}

// One token's logits and target, in the notation of cross_entropy.h.
template <class T, bool kStaged>
class Token {
 public:
  static constexpr int N = kPackSize<T>;

  __device__ Token(const CrossEntropy& problem, const RowTeam<N>& team)
      : problem_(problem),
        target_(problem.targets[team.row]),
        // An ignored row has no columns, not even for a pack that overhangs its start.
        width_(target_ == problem.ignore_index ? -N : static_cast<int>(problem.classes)),
        logits_(team, static_cast<const T*>(problem.logits.data), width_),
        weight_(target_weight(problem, target_)),
        spread_(problem.label_smoothing / static_cast<float>(problem.classes)) {}

  __device__ bool ignored() const { return width_ < 0; }
  __device__ int width() const { return width_; }
  __device__ float weight() const { return weight_; }
  __device__ float peak() const { return (1.f - problem_.label_smoothing) * weight_; }
  __device__ float spread() const { return spread_; }

  __device__ Floats<N> logits(PackPosition at, float outside) const {
    return logits_.read(at, outside);
  }

  __device__ float capped(float logit) const {
    const float cap = problem_.softcap;
    return cap == 0.f ? logit : __fmul_rn(cap, tanhf(logit * (1.f / cap)));
  }

  __device__ Floats<N> z(PackPosition at) const {
    const Floats<N> x = logits_.unmasked(at);
    if (problem_.softcap == 0.f) return x;
    return generate<N>([&](int i) { return capped(x[i]); });
  }

  // Without smoothing, only one pack of the row has any.
  __device__ bool has_q(PackPosition at) const {
    return spread_ != 0.f || in_row(static_cast<int>(target_) - at.column, N);
  }

  __device__ Floats<N> q(PackPosition at) const {
    const Floats<N> weights =
        load_parameter<N, float>({problem_.class_weights}, at.column, width_, 1.f);
    const int hit = static_cast<int>(target_) - at.column;
    return generate<N>([&](int i) { return spread_ * weights[i] + (i == hit ? peak() : 0.f); });
  }

  __device__ void write_gradient(const RowTeam<N>& team, RowGradient terms, T* matrix) const {
    const int classes = static_cast<int>(problem_.classes);
    const float softmax_factor = terms.share * terms.softmax_factor;
    const auto gradient = [&](PackPosition at) {
      const Floats<N> values = z(at);
      Floats<N> result =
          generate<N>([&](int i) { return softmax_factor * exp_for<T>(values[i] - terms.top); });
      if (has_q(at)) {
        const Floats<N> mass = q(at);
        // Rounded like the first term, so that a certain prediction has a gradient of exactly 0.
        result = generate<N>([&](int i) { return result[i] - __fmul_rn(terms.share, mass[i]); });
      }
      if (problem_.softcap != 0.f) {
        result = generate<N>([&](int i) {
          const float tanh = values[i] * (1.f / problem_.softcap);
          return result[i] * (1.f - tanh * tanh);
        });
      }
      return result;
    };
    team.for_each_pack(classes, [&](PackPosition at) {
      store(matrix + team.offset, at.column, classes, ignored() ? filled<N>(0.f) : gradient(at));
    });
  }

 private:
  const CrossEntropy& problem_;
  int64_t target_;
  int width_;
  RowReader<T, N, kStaged> logits_;
  float weight_;
  float spread_;
};

__global__ void target_weights_kernel(CrossEntropy problem, float* weights) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= problem.rows) return;
  const int64_t target = problem.targets[row];
  assert((target == problem.ignore_index || (target >= 0 && target < problem.classes)) &&
         "hotops cross_entropy: a target is out of range");
  weights[row] = target_weight(problem, target);
}

// Overwrites the logits if `pending` is given, and otherwise fills `gradients`.
template <class T, bool kStaged>
__global__ void __launch_bounds__(kMaxTeamBlock)
    cross_entropy_forward_kernel(const __grid_constant__ CrossEntropy problem, RowLayout layout,
                                 CrossEntropyTotals totals, float* losses, RowGradient* gradients,
                                 float* pending) {
  constexpr int N = kPackSize<T>;
  auto* logits = static_cast<T*>(const_cast<void*>(problem.logits.data));
  const RowTeam<N> team(layout, logits);
  const Token<T, kStaged> token(problem, team);
  const int width = token.width();
  const float share = totals.denominator == nullptr ? 1.f : 1.f / *totals.denominator;
  const float weight_sum = totals.class_weight_sum == nullptr ? static_cast<float>(problem.classes)
                                                              : *totals.class_weight_sum;
  TeamReducer reducer(layout.cluster);
  await_copies<0>();

  float top = kNegativeInfinity;
  team.for_each_pack(width, [&](PackPosition at) {
    top = accumulate<Max>(top, token.logits(at, kNegativeInfinity));
  });
  top = token.capped(reducer.reduce<Max>(top));

  Floats<2> sums{};  // of exp(z - top), and of q (top - z)
  team.for_each_pack(width, [&](PackPosition at) {
    const Floats<N> z = token.z(at);
    const Floats<N> e = generate<N>([&](int i) { return exp_for<T>(z[i] - top); });
    sums[0] += accumulate<Sum>(0.f, masked(e, at.column, width, 0.f));
    if (token.has_q(at)) {
      const Floats<N> q = token.q(at);
      const Floats<N> terms =
          generate<N>([&](int i) { return q[i] == 0.f ? 0.f : q[i] * (top - z[i]); });
      sums[1] += accumulate<Sum>(0.f, masked(terms, at.column, width, 0.f));
    }
  });
  sums = reducer.reduce<Sum>(sums);

  const float log_sum = logf(sums[0]);
  const float lse = top + log_sum;
  const float q_sum = token.peak() + token.spread() * weight_sum;
  const float z_weight = problem.z_loss * token.weight() * lse;
  const float softmax_weight = q_sum + 2.f * z_weight;
  RowGradient terms{top, softmax_weight / sums[0], share};
  if (team.leads) {
    // An ignored row gives 0 / 0 if all are ignored, and so torch's NaN.
    losses[team.row] = share * (token.ignored() ? 0.f : sums[1] + q_sum * log_sum + z_weight * lse);
    if (gradients != nullptr) gradients[team.row] = terms;
  }
  if (pending == nullptr) return;

  float left_out = 1.f;
  if (std::is_same_v<T, __half> && !token.ignored()) {
    // Most of a mean's gradient is below float16's range until the loss scale arrives.
    const float bound = fmaxf(fabsf(softmax_weight) + fabsf(q_sum), 0x1p-100f);
    terms.share = ldexpf(1.f, 14 - ilogbf(bound));
    left_out = share / terms.share;
  }
  if (team.leads) pending[team.row] = left_out;
  token.write_gradient(team, terms, logits);
}

template <class T>
__global__ void __launch_bounds__(kMaxTeamBlock)
    cross_entropy_backward_kernel(const __grid_constant__ CrossEntropy problem, RowLayout layout,
                                  const RowGradient* gradients, Upstream upstream, T* grad_logits) {
  const RowTeam<kPackSize<T>> team(layout, grad_logits);
  const Token<T, true> token(problem, team);
  RowGradient terms = gradients[team.row];
  terms.share *= upstream.values[team.row * upstream.stride];
  await_copies<0>();
  token.write_gradient(team, terms, grad_logits);
}

template <class T>
__global__ void rescale_kernel(RowLayout layout, T* gradient, const float* pending,
                               Upstream upstream) {
  constexpr int N = kPackSize<T>;
  const RowTeam<N> team(layout, gradient);
  const float factor = pending[team.row] * upstream.values[team.row * upstream.stride];
  if (factor == 1.f) return;
  T* row = gradient + team.offset;
  team.for_each_pack(layout.width, [&](PackPosition at) {
    const Floats<N> values = load<N>(row, at.column, layout.width);
    store(row, at.column, layout.width, generate<N>([&](int i) { return values[i] * factor; }));
  });
}

template <class T>
RowWork row_work(const void* matrix, int64_t rows, int64_t classes) {
  return {rows, classes, kPackSize<T>, kBufferAlignment,
          reinterpret_cast<uintptr_t>(matrix) % kBufferAlignment == 0};
}

void launch_forward(const CrossEntropy& problem, CrossEntropyTotals totals, float* losses,
                    RowGradient* gradients, float* pending, Stream stream) {
  dispatch(problem.logits.type, [&]<class T>() {
    const RowPlan plan =
        plan_row_reduction(row_work<T>(problem.logits.data, problem.rows, problem.classes));
    launch(plan.staged ? cross_entropy_forward_kernel<T, true>
                       : cross_entropy_forward_kernel<T, false>,
           plan.shape, stream, problem, plan.layout, totals, losses, gradients, pending);
  });
}

}  // namespace

void cross_entropy_target_weights_cuda(const CrossEntropy& problem, float* weights, Stream stream) {
  constexpr int kThreads = 256;
  launch(target_weights_kernel, {grid_extent(ceil_div<int64_t>(problem.rows, kThreads)), kThreads},
         stream, problem, weights);
}

void cross_entropy_forward_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                float* losses, RowGradient* gradients, Stream stream) {
  launch_forward(problem, totals, losses, gradients, nullptr, stream);
}

void cross_entropy_overwrite_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                  float* losses, float* pending, Stream stream) {
  launch_forward(problem, totals, losses, nullptr, pending, stream);
}

void cross_entropy_backward_cuda(const CrossEntropy& problem, const RowGradient* gradients,
                                 Upstream upstream, Buffer grad_logits, Stream stream) {
  dispatch(problem.logits.type, [&]<class T>() {
    const RowPlan plan = plan_row_map(row_work<T>(grad_logits.data, problem.rows, problem.classes));
    launch(cross_entropy_backward_kernel<T>, plan.shape, stream, problem, plan.layout, gradients,
           upstream, static_cast<T*>(grad_logits.data));
  });
}

void cross_entropy_rescale_cuda(Buffer gradient, int64_t rows, int64_t classes,
                                const float* pending, Upstream upstream, Stream stream) {
  dispatch(gradient.type, [&]<class T>() {
    // Whole rows make few blocks, and so a quick exit when there is nothing to do.
    const RowPlan plan = plan_streaming(row_work<T>(gradient.data, rows, classes));
    launch(rescale_kernel<T>, plan.shape, stream, plan.layout, static_cast<T*>(gradient.data),
           pending, upstream);
  });
}

}  // namespace hotops::nn
