// Sharing a batch among threads, and giving each matrix its verdict.
#include <algorithm>
#include <optional>
#include <vector>

#include "backends/cpu/inverse/blocked.h"
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/lane_batch.h"
#include "backends/cpu/inverse/second_look.h"

namespace oarlock::cpu {
namespace {

/// The first pass may have been too little work to share, when this is not.
template <class T>
void look_again_at(const inversion::Problem<T>& problem, const KernelsFor<T>& kernels,
                   const std::vector<int64_t>& indices) {
  const auto cycles = static_cast<double>(1000 + 100 * problem.a.n * problem.a.n);
  const int threads = threads_for(cycles * static_cast<double>(indices.size()));
  parallel_workers(std::ssize(indices), threads, [&](TaskQueue& queue) {
    SecondLook look(static_cast<int>(problem.a.n), kPartsOf<T>, kernels.in_double(), 1);
    const Buffer<T> copy(problem.a.n, problem.a.n);
    while (queue.take(kMatricesInARow)) {
      const int64_t index = indices[queue.task()];
      problem.record(index,
                     look.run(problem.a.matrix(index, copy.data()), problem.y.matrix(index)));
    }
  });
}

template <class T>
void invert_in_lanes(const inversion::Problem<T>& problem, const KernelsFor<T>& kernels) {
  const LaneShape shape{problem.a.batch.count(), problem.a.n};
  for_each_lane_task<T>(shape, kernels, [&](const LaneWorker<T>& worker, auto job) {
    job.from = worker.read(problem.a, 0);
    job.to = worker.room_for(problem.y);
    if (!problem.wants_verdicts()) {
      auto quick = job;
      quick.rconds = nullptr;
      if (kernels.invert_lanes(quick)) return worker.finish(problem.y);
    }
    const bool trusts_all = kernels.invert_lanes(job);
    worker.finish(problem.y);
    problem.record_as_regular(worker.first(), worker.count(), job.rconds);
    if (trusts_all) return;
    std::vector<int64_t> doubted;
    for (int64_t place = 0; place < worker.count(); ++place) {
      if (job.rconds[place] == 0) doubted.push_back(worker.first() + place);
    }
    look_again_at(problem, kernels, doubted);
  });
}

/// Returns whether the result is to be trusted, and then has recorded it.
template <class T>
bool invert_one(const inversion::Problem<T>& problem, int64_t index, const second_look::Matrix& a,
                BlockedInverse<RealOf<T>>& work) {
  using Real = RealOf<T>;
  const auto load = [&] { work.load(static_cast<const Real*>(a.data), a.stride); };
  load();
  const Real a_squares = work.sum_of_squares();
  Real a_norm = problem.wants_verdicts() ? work.one_norm() : 0;
  if (!work.invert()) return false;
  work.store(reinterpret_cast<Real*>(problem.y[index]), problem.y.stride * kPartsOf<T>);

  const Real pivot = work.largest_pivot();
  const SquaresBound<Real> bound(a.n);
  if (!problem.wants_verdicts() && a_squares * work.sum_of_squares() < bound.most_product &&
      pivot * pivot < a_squares * bound.most_growth) {
    return true;
  }
  const Real y_norm = work.one_norm();
  if (!problem.wants_verdicts()) {
    load();
    a_norm = work.one_norm();
  }
  if (!second_look::is_trusted(a.n, a_norm, y_norm, pivot)) return false;
  problem.record(index, {0, std::min<Real>(1 / (a_norm * y_norm), 1)});
  return true;
}

template <class T>
void invert_in_columns(const inversion::Problem<T>& problem, const KernelsFor<T>& kernels) {
  const auto& a = problem.a;
  const BatchThreads threads(a.batch.count(), product_cycles<T>(a.n, kernels));
  parallel_workers(a.batch.count(), threads.across, [&](TaskQueue& queue) {
    BlockedInverse<RealOf<T>> work(static_cast<int>(a.n), kPartsOf<T>, kernels, threads.within);
    const Buffer<T> copy(a.has_dense_rows() ? 0 : a.n, a.n);
    std::optional<SecondLook> look;
    while (queue.take(kMatricesInARow)) {
      const int64_t index = queue.task();
      const second_look::Matrix input = problem.a.matrix(index, copy.data());
      if (invert_one(problem, index, input, work)) continue;
      if (!look) look.emplace(input.n, input.parts, kernels.in_double(), threads.within);
      problem.record(index, look->run(input, problem.y.matrix(index)));
    }
  });
}

}  // namespace

template <class T>
void inverse_forward(Call& call, const KernelsFor<T>& kernels) {
  const inversion::Problem<T> problem(call);
  if (problem.a.n == 0 || problem.a.batch.count() == 0) return problem.record_all_as_empty();
  // The order alone decides, so that a matrix has the same bits in any batch.
  if (problem.a.n <= kernels.most_in_lanes) return invert_in_lanes(problem, kernels);
  invert_in_columns(problem, kernels);
}

template void inverse_forward<float>(Call&, const InverseKernels<float>&);
template void inverse_forward<double>(Call&, const InverseKernels<double>&);
template void inverse_forward<std::complex<float>>(Call&, const InverseKernels<float>&);
template void inverse_forward<std::complex<double>>(Call&, const InverseKernels<double>&);

}  // namespace oarlock::cpu
