// SwiGLU and GeGLU, one pack for each thread. Forward: two reads and one write. Backward: three
// reads and two writes.
#include "core/nn/gated.h"

#include "core/common/launch.cuh"
#include "core/common/pack.cuh"
#include "core/nn/activations.cuh"

namespace hotops::nn {
namespace {

constexpr int kGatedThreads = 256;

struct GatedGrid {
  int64_t packs_per_row;
  bool aligned;  // every row of every matrix
};

// A thread's columns, in any of the matrices.
template <class T>
class Cells {
 public:
  static constexpr int N = kPackSize<T>;

  __device__ Cells(const Gated& args, GatedGrid grid) {
    const uint64_t pack = uint64_t{blockIdx.x} * kGatedThreads + threadIdx.x;
    row_ = args.rows == 1 ? 0 : pack / grid.packs_per_row;
    column_ = (pack - row_ * grid.packs_per_row) * N;
    count_ = row_ < args.rows ? max(min(args.width - column_, int64_t{N}), int64_t{0}) : 0;
    is_pack_ = grid.aligned && count_ == N;
  }

  // Calls body(read, write). One branch for all the matrices lets their loads overlap.
  template <class Body>
  __device__ void visit(const Body& body) const {
    if (is_pack_) {
      return body([&](auto matrix) { return load<N>(start(matrix)); },
                  [&](auto matrix, const Floats<N>& values) { store(start(matrix), values); });
    }
    body(
        [&](auto matrix) {
          return generate<N>(
              [&](int i) { return i < count_ ? static_cast<float>(start(matrix)[i]) : 0.f; });
        },
        [&](auto matrix, const Floats<N>& values) {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (i < count_) start(matrix)[i] = static_cast<T>(values[i]);
          }
        });
  }

 private:
  template <class Void>
  __device__ auto* start(StridedRows<Void> matrix) const {
    using Value = std::conditional_t<std::is_const_v<Void>, const T, T>;
    return static_cast<Value*>(matrix.data) + row_ * matrix.stride + column_;
  }

  int64_t row_;
  int64_t column_;
  int count_;
  bool is_pack_;
};

template <class T, class A>
__global__ void __launch_bounds__(kGatedThreads) gated_forward_kernel(Gated args, GatedGrid grid) {
  constexpr int N = kPackSize<T>;
  Cells<T>(args, grid).visit([&](const auto& read, const auto& write) {
    const Floats<N> x = read(args.gate);
    const Floats<N> up = read(args.up);
    write(args.output, generate<N>([&](int i) { return A::at(x[i]).value * up[i]; }));
  });
}

template <class T, class A>
__global__ void __launch_bounds__(kGatedThreads)
    gated_backward_kernel(Gated args, GatedGradients gradients, GatedGrid grid) {
  constexpr int N = kPackSize<T>;
  Cells<T>(args, grid).visit([&](const auto& read, const auto& write) {
    const Floats<N> x = read(args.gate);
    const Floats<N> up = read(args.up);
    const Floats<N> dy = read(gradients.grad_output);
    Floats<N> active;
    write(gradients.grad_gate, generate<N>([&](int i) {
            const auto [value, slope] = A::at(x[i]);
            active[i] = value;
            return dy[i] * up[i] * slope;
          }));
    write(gradients.grad_up, generate<N>([&](int i) { return dy[i] * active[i]; }));
    if (args.output.data == nullptr) return;
    write(args.output, generate<N>([&](int i) { return active[i] * up[i]; }));
  });
}

// Calls launch.operator()<T, A>(shape, grid).
template <class Launch, class... Matrices>
void plan(const Gated& args, const Launch& launch, const Matrices&... more) {
  dispatch(args.type, [&]<class T>() {
    const auto is_aligned = [&](const auto& matrix) {
      return reinterpret_cast<uintptr_t>(matrix.data) % kBufferAlignment == 0 &&
             (args.rows == 1 || matrix.stride % kPackSize<T> == 0);
    };
    const GatedGrid grid{ceil_div<int64_t>(args.width, kPackSize<T>),
                         is_aligned(args.gate) && is_aligned(args.up) && is_aligned(args.output) &&
                             (is_aligned(more) && ...)};
    const unsigned blocks =
        grid_extent(ceil_div<int64_t>(args.rows * grid.packs_per_row, kGatedThreads));
    dispatch_activation<T>(args.activation, [&]<class A>() {
      launch.template operator()<T, A>(LaunchShape{blocks, kGatedThreads}, grid);
    });
  });
}

}  // namespace

void gated_forward_cuda(const Gated& args, Stream stream) {
  plan(args, [&]<class T, class A>(const LaunchShape& shape, GatedGrid grid) {
    launch(gated_forward_kernel<T, A>, shape, stream, args, grid);
  });
}

void gated_backward_cuda(const Gated& args, const GatedGradients& gradients, Stream stream) {
  plan(
      args,
      [&]<class T, class A>(const LaunchShape& shape, GatedGrid grid) {
        launch(gated_backward_kernel<T, A>, shape, stream, args, gradients, grid);
      },
      gradients.grad_output, gradients.grad_gate, gradients.grad_up);
}

}  // namespace hotops::nn
