// Sharing a batch among threads, and giving each matrix its verdict.
#include "backends/cpu/inverse/blocked.h"
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/lane_batch.h"

namespace oarlock::cpu {
namespace {

template <class T>
void invert_in_lanes(const inversion::Problem<T>& problem, const KernelsFor<T>& kernels) {
  for_each_lane_task(problem.y, kernels, 1, [&](const LaneWorker<T>& worker, auto job) {
    job.from = worker.read(problem.a, 0);
    if (!problem.wants_verdicts()) job.rconds = nullptr;
    const bool any_step = kernels.invert_lanes(job);
    worker.finish();
    if (!any_step && job.rconds == nullptr) return;
    for (int64_t place = 0; place < worker.count(); ++place) {
      problem.record(worker.first() + place, static_cast<int>(job.steps[place]),
                     job.rconds != nullptr ? job.rconds[place] : 0);
    }
  });
}

template <class T>
void invert_in_columns(const inversion::Problem<T>& problem, const KernelsFor<T>& kernels) {
  using Real = RealOf<T>;
  const auto& a = problem.a;
  const BatchThreads threads(a.batch.count(), product_cycles<T>(a.n, kernels));
  parallel_workers(a.batch.count(), threads.across, [&](TaskQueue& queue) {
    BlockedInverse<Real> work(static_cast<int>(a.n), kPartsOf<T>, kernels, threads.within);
    const Buffer<T> copy(a.has_dense_rows() ? 0 : a.n, a.n);
    while (queue.take(kMatricesInARow)) {
      const int64_t index = queue.task();
      if (a.has_dense_rows()) {
        work.load(reinterpret_cast<const Real*>(a[index]), a.stride * kPartsOf<T>);
      } else {
        a.read(index, 1, copy.data());
        work.load(reinterpret_cast<const Real*>(copy.data()), a.n * kPartsOf<T>);
      }
      const Real norm = problem.wants_verdicts() ? work.one_norm() : 0;
      if (const int step = work.invert(); step != 0) {
        problem.give_up_on(index, step);
        continue;
      }
      work.store(reinterpret_cast<Real*>(problem.y[index]), problem.y.stride * kPartsOf<T>);
      if (problem.wants_verdicts()) problem.record(index, 0, 1 / (norm * work.one_norm()));
    }
  });
}

}  // namespace

template <class T>
void inverse_forward(const KernelCall& call, const KernelsFor<T>& kernels) {
  const inversion::Problem<T> problem(call);
  if (problem.a.n == 0 || problem.a.batch.count() == 0) return problem.record_all_as_empty();
  // The order alone decides, so that a matrix has the same bits in any batch.
  if (problem.a.n <= kernels.most_in_lanes) return invert_in_lanes(problem, kernels);
  invert_in_columns(problem, kernels);
}

template void inverse_forward<float>(const KernelCall&, const InverseKernels<float>&);
template void inverse_forward<double>(const KernelCall&, const InverseKernels<double>&);
template void inverse_forward<std::complex<float>>(const KernelCall&, const InverseKernels<float>&);
template void inverse_forward<std::complex<double>>(const KernelCall&,
                                                    const InverseKernels<double>&);

}  // namespace oarlock::cpu
