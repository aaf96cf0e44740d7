// The gradient, -y^H grad y^H: in lanes for small matrices, and else as two linear layers.
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/lane_batch.h"
#include "backends/cpu/linear/driver.h"

namespace oarlock::cpu {
namespace {

template <class T>
class GradientWorker {
 public:
  using Real = RealOf<T>;

  GradientWorker(const inversion::BackwardProblem<T>& problem, const MicroKernels& kernels)
      : problem_(problem),
        kernels_(kernels),
        n_(problem.y.n),
        adjoint_(n_, n_),
        copy_(n_, n_),
        product_(n_, n_),
        expanded_(kParts == 2 ? 2 * n_ : 0, n_) {}

  void run(int64_t index) const {
    problem_.y.transposed().read(index, 1, adjoint_.data());
    std::transform(&adjoint_[0], &adjoint_[n_ * n_], &adjoint_[0], inversion::conjugate<T>);
    problem_.grad.read(index, 1, copy_.data());
    multiply(copy_.data(), adjoint_.data(), -1, product_.data(), n_);
    multiply(adjoint_.data(), product_.data(), 1, problem_.da[index], problem_.da.stride);
  }

 private:
  static constexpr int kParts = kPartsOf<T>;

  void multiply(const T* a, const T* b, double sign, T* to, int64_t stride) const {
    if constexpr (kParts == 2) {
      // Read as reals, a's rows alternate parts. Each imaginary one meets i times b's row.
      for (int64_t row = 0; row < n_; ++row) {
        std::copy_n(b + row * n_, n_, &expanded_[2 * row * n_]);
        std::transform(b + row * n_, b + (row + 1) * n_, &expanded_[(2 * row + 1) * n_],
                       [](T value) { return T(-value.imag(), value.real()); });
      }
      b = expanded_.data();
    }
    const int64_t width = n_ * kParts;
    run_layer<Real>({.x = {reinterpret_cast<const Real*>(a), n_, width, width},
                     .w = {{reinterpret_cast<const Real*>(b), width, width, width}},
                     .settings = {.alpha = sign}},
                    {reinterpret_cast<Real*>(to), n_, width, stride * kParts}, kernels_);
  }

  const inversion::BackwardProblem<T>& problem_;
  const MicroKernels& kernels_;
  int64_t n_;
  Buffer<T> adjoint_;
  Buffer<T> copy_;
  Buffer<T> product_;
  Buffer<T> expanded_;
};

}  // namespace

template <class T>
void inverse_backward(Call& call, const KernelsFor<T>& kernels) {
  const inversion::BackwardProblem<T> problem(call);
  const int64_t count = problem.y.batch.count();
  if (problem.y.n == 0 || count == 0) return;
  if (problem.y.n <= kernels.most_in_lanes_backward) {
    return for_each_lane_task(problem.da, kernels, [&](const LaneWorker<T>& worker, auto job) {
      job.from = worker.read(problem.y, 0);
      job.grad = worker.read(problem.grad, 1);
      kernels.differentiate_lanes(job);
      worker.finish();
    });
  }
  const BatchThreads threads(count, 2 * product_cycles<T>(problem.y.n, kernels));
  parallel_workers(count, threads.across, [&](TaskQueue& queue) {
    const GradientWorker<T> worker(problem, *kernels.products);
    while (queue.take(kMatricesInARow)) {
      worker.run(queue.task());
    }
  });
}

template void inverse_backward<float>(Call&, const InverseKernels<float>&);
template void inverse_backward<double>(Call&, const InverseKernels<double>&);
template void inverse_backward<std::complex<float>>(Call&, const InverseKernels<float>&);
template void inverse_backward<std::complex<double>>(Call&, const InverseKernels<double>&);

}  // namespace oarlock::cpu
