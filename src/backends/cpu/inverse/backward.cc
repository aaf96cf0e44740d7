// The gradients' products: in lanes for small matrices, and else as linear layers.
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/lane_batch.h"
#include "backends/cpu/linear/driver.h"

namespace oarlock::cpu {
namespace {

/// For products of n x depth and depth x n.
template <class T>
class LayerProduct {
 public:
  using Real = RealOf<T>;

  LayerProduct(int64_t n, int64_t depth, const MicroKernels& kernels)
      : left(n, depth),
        right(depth, n),
        kernels_(kernels),
        n_(n),
        depth_(depth),
        expanded_(kParts == 2 ? 2 * depth : 0, n) {}

  void multiply(const T* a, const T* b, double sign, T* to, int64_t stride) const {
    if constexpr (kParts == 2) {
      // Read as reals, a's rows alternate parts. Each imaginary one meets i times b's row.
      for (int64_t row = 0; row < depth_; ++row) {
        std::copy_n(b + row * n_, n_, &expanded_[2 * row * n_]);
        std::transform(b + row * n_, b + (row + 1) * n_, &expanded_[(2 * row + 1) * n_],
                       [](T value) { return T(-value.imag(), value.real()); });
      }
      b = expanded_.data();
    }
    const int64_t width = n_ * kParts;
    const int64_t depth = depth_ * kParts;
    run_layer<Real>({.x = {reinterpret_cast<const Real*>(a), n_, depth, depth},
                     .w = {{reinterpret_cast<const Real*>(b), depth, width, width}},
                     .settings = {.alpha = sign}},
                    {reinterpret_cast<Real*>(to), n_, width, stride * kParts}, kernels_);
  }

  /// Room for the operands.
  Buffer<T> left;
  Buffer<T> right;

 private:
  static constexpr int kParts = kPartsOf<T>;

  const MicroKernels& kernels_;
  int64_t n_;
  int64_t depth_;
  Buffer<T> expanded_;
};

template <class T>
void differentiate_by_layers(const inversion::BackwardProblem<T>& problem,
                             const KernelsFor<T>& kernels) {
  const int64_t n = problem.y.n;
  const int64_t count = problem.y.batch.count();
  const BatchThreads threads(count, 2 * product_cycles<T>(n, kernels));
  parallel_workers(count, threads.across, [&](TaskQueue& queue) {
    const LayerProduct<T> work(n, n, *kernels.products);
    const Buffer<T> first(n, n);
    while (queue.take(kMatricesInARow)) {
      const int64_t index = queue.task();
      problem.grad.read(index, 1, work.left.data());
      problem.y.adjoint().read(index, 1, work.right.data());
      work.multiply(work.left.data(), work.right.data(), -1, first.data(), n);
      work.multiply(work.right.data(), first.data(), 1, problem.da[index], problem.da.stride);
    }
  });
}

}  // namespace

template <class T>
void inverse_backward(Call& call, const KernelsFor<T>& kernels) {
  const inversion::BackwardProblem<T> problem(call);
  const LaneShape shape{problem.y.batch.count(), problem.y.n};
  if (shape.n == 0 || shape.count == 0) return;
  if (shape.n > kernels.most_in_lanes_backward) {
    differentiate_by_layers(problem, kernels);
    return inversion::clear_where_zero(problem.grad, problem.da);
  }
  for_each_lane_task<T>(shape, kernels, [&](const LaneWorker<T>& worker, auto job) {
    job.from = worker.read(problem.y, 0);
    job.other = worker.read(problem.grad, 1);
    job.to = worker.room_for(problem.da);
    kernels.differentiate_lanes(job);
    worker.finish(problem.da);
  });
}

template <class T>
void multiply_batch(const inversion::Matrices<const T>& left,
                    const inversion::Matrices<const T>& right, double sign,
                    const inversion::Matrices<T>& to, const KernelsFor<T>& kernels) {
  const int64_t depth = left.columns;
  const LaneShape shape{to.batch.count(), to.n, std::max(to.n, depth)};
  if (shape.columns <= kernels.most_in_lanes_backward) {
    return for_each_lane_task<T>(shape, kernels, [&](const LaneWorker<T>& worker, auto job) {
      job.from = worker.read(left, 0);
      job.other = worker.read(right, 1);
      job.to = worker.room_for(to);
      job.columns = static_cast<int>(depth);
      kernels.multiply_groups(job, sign < 0);
      worker.finish(to);
    });
  }
  const BatchThreads threads(shape.count, product_cycles<T>(to.n, kernels));
  parallel_workers(shape.count, threads.across, [&](TaskQueue& queue) {
    const LayerProduct<T> work(to.n, depth, *kernels.products);
    while (queue.take(kMatricesInARow)) {
      left.read(queue.task(), 1, work.left.data());
      right.read(queue.task(), 1, work.right.data());
      work.multiply(work.left.data(), work.right.data(), sign, to[queue.task()], to.stride);
    }
  });
}

#define OARLOCK_INSTANTIATE(T)                                                 \
  template void inverse_backward<T>(Call&, const KernelsFor<T>&);              \
  template void multiply_batch<T>(const inversion::Matrices<const T>&,         \
                                  const inversion::Matrices<const T>&, double, \
                                  const inversion::Matrices<T>&, const KernelsFor<T>&);
OARLOCK_INSTANTIATE(float)
OARLOCK_INSTANTIATE(double)
OARLOCK_INSTANTIATE(std::complex<float>)
OARLOCK_INSTANTIATE(std::complex<double>)
#undef OARLOCK_INSTANTIATE

}  // namespace oarlock::cpu
