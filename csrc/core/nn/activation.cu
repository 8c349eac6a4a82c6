// Forward: one read and one write. Backward: two reads and one write.
#include "core/nn/activation.h"

#include "core/common/elementwise.cuh"
#include "core/nn/activations.cuh"

namespace hotops::nn {
namespace {

template <class A>
struct Forward {
  template <int N>
  __device__ Floats<N> operator()(int64_t /*index*/, const Floats<N>& x) const {
    return generate<N>([&](int i) { return A::at(x[i]).value; });
  }
};

template <class A>
struct Backward {
  template <int N>
  __device__ Floats<N> operator()(int64_t /*index*/, const Floats<N>& dy,
                                  const Floats<N>& x) const {
    return generate<N>([&](int i) { return dy[i] * A::at(x[i]).slope; });
  }
};

template <template <class> class Pass, class... Inputs>
void launch_pass(Activation activation, int64_t count, Stream stream, Buffer output,
                 Inputs... inputs) {
  dispatch(output.type, [&]<class T>() {
    dispatch_activation<T>(activation, [&]<class A>() {
      launch_elementwise<T>(Pass<A>{}, count, stream, output, inputs...);
    });
  });
}

}  // namespace

void activation_forward_cuda(ConstBuffer input, Buffer output, int64_t count, Activation activation,
                             Stream stream) {
  launch_pass<Forward>(activation, count, stream, output, input);
}

void activation_backward_cuda(ConstBuffer grad_output, ConstBuffer input, Buffer grad_input,
                              int64_t count, Activation activation, Stream stream) {
  launch_pass<Backward>(activation, count, stream, grad_input, grad_output, input);
}

}  // namespace hotops::nn
