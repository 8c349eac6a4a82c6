// Cross-entropy. The forward pass reads the logits once, and the backward pass reads them again
// and writes the gradient. Overwriting does both from one read.
#include "core/nn/cross_entropy.h"

#include <cassert>
#include <cfloat>

#include "core/common/parameter.cuh"
#include "core/common/thread_group.cuh"

namespace hotops::nn {
namespace {

// The forward pass does little work on each value, so a thread takes many to amortise its set-up.
constexpr int kLossPacks = 8;
constexpr int kClusterBlockThreads = 256;

__device__ float target_weight(const CrossEntropy& problem, int64_t target) {
  if (target == problem.ignore_index || target < 0 || target >= problem.classes) return 0.f;
  return problem.class_weights == nullptr ? 1.f : problem.class_weights[target];
}

// One token's logits and target, in the notation of cross_entropy.h. kPlain means neither
// soft-capping nor label smoothing, which halves the registers that a kernel needs.
template <class T, bool kStaged, bool kPlain>
class Token {
 public:
  static constexpr int N = kPackSize<T>;

  __device__ Token(const CrossEntropy& problem, const RowLayout& layout, const ThreadGroup& group)
      : problem_(problem),
        target_(problem.targets[group.row]),
        start_(static_cast<const T*>(problem.logits.data) + group.row * problem.row_stride),
        span(layout, group, start_, layout.width),
        logits(span, start_),
        weight(target_weight(problem, target_)) {}

  __device__ bool ignored() const { return target_ == problem_.ignore_index; }
  __device__ bool holds_target() const {
    return static_cast<uint64_t>(target_ - problem_.first_class) < problem_.columns;
  }
  // -1 if the target is in another shard.
  __device__ int target_column() const {
    return holds_target() ? static_cast<int>(target_ - problem_.first_class) : -1;
  }
  __device__ bool has_cap() const { return !kPlain && problem_.softcap != 0.f; }
  __device__ float target_q() const { return (1.f - problem_.label_smoothing) * weight; }
  __device__ float uniform_q() const {
    return kPlain ? 0.f : problem_.label_smoothing / static_cast<float>(problem_.classes);
  }

  template <int M>
  __device__ Floats<M> capped(const Floats<M>& x) const {
    if (!has_cap()) return x;
    const float cap = problem_.softcap;
    return generate<M>([&](int i) { return __fmul_rn(cap, tanhf(x[i] * (1.f / cap))); });
  }

  // Whether any q is nonzero here. Without smoothing, only the target's is.
  template <int M>
  __device__ bool has_q(Position<M> at) const {
    return uniform_q() != 0.f || static_cast<unsigned>(target_column()) - at.column < M;
  }

  template <int M>
  __device__ Floats<M> q(Position<M> at) const {
    const bool weighted = !kPlain && problem_.class_weights != nullptr;
    const Floats<M> weights = ScalarReader::load<M>(
        weighted ? problem_.class_weights + problem_.first_class : nullptr, at.column, 1.f);
    const int hit = target_column() - at.column;
    return generate<M>(
        [&](int i) { return uniform_q() * weights[i] + (i == hit ? target_q() : 0.f); });
  }

  __device__ void write_gradient(RowGradient terms, T* matrix) const {
    T* row = matrix + (start_ - static_cast<const T*>(problem_.logits.data));
    if (ignored()) {
      return span.for_each([&]<int M>(Position<M> at) { store(row + at.column, filled<M>(0.f)); });
    }
    const float softmax_factor = terms.scale * terms.softmax_factor;
    span.for_each([&]<int M>(Position<M> at) {
      const Floats<M> z = capped(logits[at]);
      Floats<M> gradient =
          generate<M>([&](int i) { return softmax_factor * exp_for<T>(z[i] - terms.max); });
      if (has_q(at)) {
        const Floats<M> mass = q(at);
        // Rounded like the first term, so that a certain prediction has a gradient of exactly 0.
        gradient =
            generate<M>([&](int i) { return gradient[i] - __fmul_rn(terms.scale, mass[i]); });
      }
      if (has_cap()) {
        gradient = generate<M>([&](int i) {
          const float tanh = z[i] * (1.f / problem_.softcap);
          return gradient[i] * (1.f - tanh * tanh);
        });
      }
      store(row + at.column, gradient);
    });
  }

 private:
  const CrossEntropy& problem_;
  int64_t target_;
  const T* start_;

 public:
  const RowSpan<N> span;
  const RowReader<T, N, kStaged> logits;
  const float weight;
};

__global__ void target_weights_kernel(CrossEntropy problem, float* weights) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= problem.rows) return;
  const int64_t target = problem.targets[row];
  assert((target == problem.ignore_index || (target >= 0 && target < problem.classes)) &&
         "hotops cross_entropy: a target is out of range");
  weights[row] = target_weight(problem, target);
}

// Where a forward pass writes. It fills `statistics` alone, or `losses` and one of the other two.
struct ForwardOutputs {
  float* losses = nullptr;
  RowGradient* gradients = nullptr;
  float* row_scales = nullptr;  // if given, the logits are replaced by their gradient
  RowStatistics<float>* statistics = nullptr;
  float float16_scale = 0;
};

template <class T, bool kStaged, bool kPlain>
__global__ void __launch_bounds__(kMaxGroupBlock)
    cross_entropy_forward_kernel(const __grid_constant__ CrossEntropy problem, RowLayout layout,
                                 CrossEntropyTotals totals, ForwardOutputs out) {
  const ThreadGroup group(layout);
  const Token<T, kStaged, kPlain> token(problem, layout, group);
  const float scale = totals.denominator == nullptr ? 1.f : 1.f / *totals.denominator;
  const float weight_sum = totals.class_weight_sum == nullptr ? static_cast<float>(problem.columns)
                                                              : *totals.class_weight_sum;
  RowReducer reducer(layout.cluster);
  await_copies<0>();

  // The floor keeps a shard that is all -inf from making the whole row NaN.
  const float row_max =
      fmaxf(token.capped(Floats<1>{token.logits.max(token.span, reducer)})[0], -FLT_MAX);
  Floats<2> sums{};  // of exp(z - max), and of q (max - z)
  token.span.for_each([&]<int M>(Position<M> at) {
    const Floats<M> z = token.capped(token.logits[at]);
    sums[0] += sum_of(generate<M>([&](int i) { return exp_for<T>(z[i] - row_max); }));
    if (token.has_q(at)) {
      const Floats<M> q = token.q(at);
      sums[1] +=
          sum_of(generate<M>([&](int i) { return q[i] == 0.f ? 0.f : q[i] * (row_max - z[i]); }));
    }
  });
  sums = reducer.reduce<Sum>(sums);

  if (out.row_scales == nullptr && !group.is_leader()) return;
  const float q_sum =
      (token.holds_target() ? token.target_q() : 0.f) + token.uniform_q() * weight_sum;
  const RowStatistics<float> statistics{row_max, sums[0], sums[1], q_sum};
  if (out.statistics != nullptr) {
    out.statistics[group.row] = statistics;
    return;
  }
  const auto [loss, softmax_weight] = row_loss(statistics, token.weight, problem.z_loss);
  RowGradient terms{row_max, softmax_weight / sums[0], scale};
  if (group.is_leader()) {
    // If all rows are ignored, a mean is 0 / 0, which gives torch's NaN.
    out.losses[group.row] = scale * (token.ignored() ? 0.f : loss);
    if (out.gradients != nullptr) out.gradients[group.row] = terms;
  }
  if (out.row_scales == nullptr) return;

  float row_scale = 1.f;
  if (std::is_same_v<T, __half> && !token.ignored()) {
    // Most of a mean's gradient would underflow float16 before the loss scale is applied.
    const float bound = fmaxf(fabsf(softmax_weight) + fabsf(q_sum), 0x1p-100f);
    terms.scale = out.float16_scale != 0 ? out.float16_scale : ldexpf(1.f, 14 - ilogbf(bound));
    row_scale = scale / terms.scale;
  }
  if (group.is_leader()) out.row_scales[group.row] = row_scale;
  token.write_gradient(terms, static_cast<T*>(const_cast<void*>(problem.logits.data)));
}

template <class T, bool kPlain>
__global__ void __launch_bounds__(kMaxGroupBlock)
    cross_entropy_backward_kernel(const __grid_constant__ CrossEntropy problem, RowLayout layout,
                                  const RowGradient* gradients, Upstream upstream, T* grad_logits) {
  const ThreadGroup group(layout);
  const Token<T, true, kPlain> token(problem, layout, group);
  RowGradient terms = gradients[group.row];
  terms.scale *= upstream.values[group.row * upstream.stride];
  await_copies<0>();
  token.write_gradient(terms, grad_logits);
}

template <class T>
__global__ void rescale_kernel(RowLayout layout, T* gradient, const float* row_scales,
                               Upstream upstream) {
  constexpr int N = kPackSize<T>;
  constexpr int kInFlight = 4;
  const ThreadGroup group(layout);
  const float factor = row_scales[group.row] * upstream.values[group.row * upstream.stride];
  if (factor == 1.f) return;
  T* row = gradient + group.offset;
  const RowSpan<N> span(layout, group, row, layout.width);
  const auto write = [&]<int M>(Position<M> at, const Floats<M>& values) {
    store(row + at.column, generate<M>([&](int i) { return values[i] * factor; }));
  };
  if (span.has_edge()) write(span.edge(), load<1>(row + span.edge().column));
  for (Position<N> at = span.pack(0); span.has(at); at = span.after(at, kInFlight)) {
    Pack<T, N> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (span.has(span.after(at, i))) packs[i] = read_pack<N>(row + span.after(at, i).column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (span.has(span.after(at, i))) write(span.after(at, i), widen(packs[i]));
    }
  }
}

template <class T>
RowWork row_work(const void* matrix, int64_t rows, int64_t classes) {
  return {rows, classes, kPackSize<T>, 1,
          reinterpret_cast<uintptr_t>(matrix) % kBufferAlignment != 0};
}

bool is_plain(const CrossEntropy& problem) {
  return problem.softcap == 0.f && problem.label_smoothing == 0.f;
}

void launch_forward(const CrossEntropy& problem, CrossEntropyTotals totals,
                    const ForwardOutputs& out, Stream stream) {
  dispatch(problem.logits.type, [&]<class T>() {
    const RowPlan plan =
        plan_row_reduction(row_work<T>(problem.logits.data, problem.rows, problem.columns),
                           kLossPacks, kClusterBlockThreads);
    const auto kernel = !plan.staged        ? cross_entropy_forward_kernel<T, false, false>
                        : is_plain(problem) ? cross_entropy_forward_kernel<T, true, true>
                                            : cross_entropy_forward_kernel<T, true, false>;
    launch(kernel, plan.shape, stream, problem, plan.layout, totals, out);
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
  launch_forward(problem, totals, {.losses = losses, .gradients = gradients}, stream);
}

void cross_entropy_statistics_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                   RowStatistics<float>* statistics, Stream stream) {
  launch_forward(problem, totals, {.statistics = statistics}, stream);
}

void cross_entropy_overwrite_cuda(const CrossEntropy& problem, CrossEntropyTotals totals,
                                  float* losses, float* row_scales, Stream stream,
                                  float float16_scale) {
  launch_forward(problem, totals,
                 {.losses = losses, .row_scales = row_scales, .float16_scale = float16_scale},
                 stream);
}

void cross_entropy_backward_cuda(const CrossEntropy& problem, const RowGradient* gradients,
                                 Upstream upstream, Buffer grad_logits, Stream stream) {
  dispatch(problem.logits.type, [&]<class T>() {
    const RowPlan plan = plan_row_map(row_work<T>(grad_logits.data, problem.rows, problem.columns));
    launch(is_plain(problem) ? cross_entropy_backward_kernel<T, true>
                             : cross_entropy_backward_kernel<T, false>,
           plan.shape, stream, problem, plan.layout, gradients, upstream,
           static_cast<T*>(grad_logits.data));
  });
}

void cross_entropy_rescale_cuda(Buffer gradient, int64_t rows, int64_t classes,
                                const float* row_scales, Upstream upstream, Stream stream) {
  dispatch(gradient.type, [&]<class T>() {
    // Enough threads to fill the GPU, yet few enough to exit quickly when every factor is 1.
    constexpr int64_t kThreads = 1 << 19;
    const RowWork work = row_work<T>(gradient.data, rows, classes);
    const int packs_per_thread =
        std::clamp<int64_t>(ceil_div(rows * work.packs(), kThreads), 4, 32);
    const RowPlan plan = plan_streaming(work, packs_per_thread);
    launch(rescale_kernel<T>, plan.shape, stream, plan.layout, static_cast<T*>(gradient.data),
           row_scales, upstream);
  });
}

int64_t linear_loss_chunk_cuda(int64_t tokens, Stream /*stream*/) {
  // With a multiple of this many tokens, the smallest of the three GEMMs fills its last wave of
  // tiles.
  const int64_t unit = 16 * device_facts().multiprocessors;
  return ceil_div(tokens, unit) * unit;
}

}  // namespace hotops::nn
