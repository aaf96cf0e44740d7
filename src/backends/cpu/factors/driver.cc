// Sharing a batch among threads, and giving each matrix its verdict. The sizes alone choose the
// kernel, so that a matrix has the same bits in any batch.
#include "backends/cpu/factors/driver.h"

#include <optional>
#include <vector>

#include "backends/cpu/factors/blocked_cholesky.h"
#include "backends/cpu/factors/review.h"
#include "backends/cpu/inverse/lane_batch.h"

namespace oarlock::cpu {
namespace {

template <class T>
class Factoring {
 public:
  using Real = RealOf<T>;
  using Doubt = factors::Doubt;

  Factoring(const factors::Systems<T>& systems, const FactorKernels<Real>& kernels)
      : systems_(systems), kernels_(kernels), shared_(*kernels.shared), n_(systems.order()) {}

  [[nodiscard]] bool fits_lanes() const {
    return n_ <= shared_.most_in_lanes && systems_.columns() <= kMostLaneColumns;
  }

  void in_lanes(bool is_cholesky) const {
    const std::vector<Real> probes = make_probes<Real>(n_);
    const LaneShape shape{systems_.count(), n_, std::max(n_, systems_.columns())};
    for_each_lane_task<T>(shape, shared_, [&](const LaneWorker<T>& worker, LaneJob<Real> own) {
      FactorJob<Real> job{own, probes.data()};
      job.from = worker.read(systems_.a, 0);
      job.columns = systems_.columns();
      if (systems_.b) job.other = worker.read(*systems_.b, 1);
      if (systems_.x) job.to = worker.room_for(*systems_.x);
      const bool trusts_all = is_cholesky ? kernels_.cholesky_lanes(job) : solve_lanes(worker, job);
      if (systems_.x) worker.finish(*systems_.x);
      if (trusts_all) return;
      if (!is_cholesky) clear_by_inverses(worker, job);
      review_lanes(worker, job.rconds, is_cholesky);
    });
  }

  void solve_in_columns() const {
    const double sides = static_cast<double>(systems_.columns()) / n_;
    const BatchThreads threads(systems_.count(), product_cycles<T>(n_, shared_) * (0.5 + sides));
    parallel_workers(systems_.count(), threads.across, [&](TaskQueue& queue) {
      const factors::SystemReader<T> reader(systems_);
      BlockedLu<Real> lu(n_, kPartsOf<T>, kernels_, threads.within);
      std::optional<FactorReview> review;
      // A matrix that is broadcast is factored once.
      const T* factored = nullptr;
      bool is_clean = false;
      bool is_regular = false;
      while (queue.take(kMatricesInARow)) {
        const int64_t index = queue.task();
        const factors::System system = reader[index];
        if (std::exchange(factored, systems_.a[index]) != systems_.a[index]) {
          lu.expect(after(index));
          lu.load(reals_of(system.a), system.a.stride);
          is_clean = lu.factor();
          is_regular = false;
        }
        const Doubt doubt = is_clean ? solve_with(lu, system, index) : Doubt::kArithmetic;
        if (doubt == Doubt::kNone || (doubt == Doubt::kSingularity && is_regular)) continue;
        const int step =
            made(review, threads.within).review_lu(system, doubt, systems_.determinants, index);
        is_regular = step == 0;
        if (!is_regular) systems_.record_failure(index, step);
      }
    });
  }

  void cholesky_in_columns() const {
    const BatchThreads threads(systems_.count(), product_cycles<T>(n_, shared_) / 3);
    parallel_workers(systems_.count(), threads.across, [&](TaskQueue& queue) {
      const factors::SystemReader<T> reader(systems_);
      BlockedCholesky<Real> work(n_, kPartsOf<T>, kernels_, threads.within);
      std::optional<FactorReview> review;
      while (queue.take(kMatricesInARow)) {
        const factors::System system = reader[queue.task()];
        work.expect(after(queue.task()));
        const auto [doubt, failed_step] =
            work.run(reals_of(system.a), system.a.stride, reals_of(system.x), system.x.stride);
        if (doubt == Doubt::kNone) continue;
        const int step = made(review, threads.within).review_cholesky(system, doubt, failed_step);
        if (step != 0) systems_.record_failure(queue.task(), step);
      }
    });
  }

 private:
  static Real* reals_of(const factors::Matrix& matrix) { return static_cast<Real*>(matrix.data); }

  [[nodiscard]] const Real* after(int64_t index) const {
    const bool is_there = systems_.a.is_dense() && index + 1 < systems_.count();
    return is_there ? reinterpret_cast<const Real*>(systems_.a[index + 1]) : nullptr;
  }

  FactorReview& made(std::optional<FactorReview>& review, int threads) const {
    return review ? *review : review.emplace(n_, kPartsOf<T>, kernels_.in_double(), threads);
  }

  Doubt solve_with(BlockedLu<Real>& lu, const factors::System& system, int64_t index) const {
    const factors::Determinants& to = systems_.determinants;
    if (to.values != nullptr) to.record(index, lu.determinant());
    const auto get = [b = reals_of(system.b), stride = system.b.stride](int row, int64_t plane) {
      return b[row * stride + plane];
    };
    const auto set = [x = reals_of(system.x), stride = system.x.stride](
                         int row, int64_t plane, Real value) { x[row * stride + plane] = value; };
    return lu.solve(system.columns, get, set);
  }

  bool solve_lanes(const LaneWorker<T>& worker, FactorJob<Real> job) const {
    const factors::Determinants& all = systems_.determinants;
    if (all.values == nullptr) return kernels_.solve_lanes(job);
    const int64_t size = job.groups * shared_.lanes;
    const Buffer<Real> room(kPartsOf<T> + 1, size);
    Real* const scales = room.data() + kPartsOf<T> * size;
    job.determinants = {all.form, room.data(), scales};
    const bool trusts_all = kernels_.solve_lanes(job);
    std::copy_n(room.data(), worker.count() * kPartsOf<T>,
                static_cast<Real*>(all.values) + worker.first() * kPartsOf<T>);
    if (all.scales != nullptr) {
      std::copy_n(scales, worker.count(), static_cast<Real*>(all.scales) + worker.first());
    }
    return trusts_all;
  }

  /// The inverse's tests are sharper than probes, and clear matrices that only have odd units.
  void clear_by_inverses(const LaneWorker<T>& worker, const LaneJob<Real>& job) const {
    constexpr auto kSingularity = static_cast<Real>(static_cast<int>(Doubt::kSingularity));
    const int lanes = shared_.lanes;
    const Buffer<Real> rconds(lanes);
    LaneJob<Real> group = job;
    group.groups = 1;
    group.to = worker.spare();
    group.rconds = rconds.data();
    for (int64_t first = 0; first < worker.count(); first += lanes) {
      Real* const doubts = job.rconds + first;
      if (std::count(doubts, doubts + lanes, kSingularity) == 0) continue;
      group.from = job.from + first * n_ * n_ * kPartsOf<T>;
      shared_.invert_lanes(group);
      for (int lane = 0; lane < lanes; ++lane) {
        if (doubts[lane] == kSingularity && rconds[lane] > 0) doubts[lane] = 0;
      }
    }
  }

  void review_lanes(const LaneWorker<T>& worker, const Real* doubts, bool is_cholesky) const {
    const factors::SystemReader<T> reader(systems_);
    std::optional<FactorReview> review;
    for (int64_t place = 0; place < worker.count(); ++place) {
      if (doubts[place] == 0) continue;
      const auto doubt = static_cast<Doubt>(static_cast<int>(doubts[place]));
      const int64_t index = worker.first() + place;
      const int step = is_cholesky ? made(review, 1).review_cholesky(reader[index], doubt, 0)
                                   : made(review, 1).review_lu(reader[index], doubt,
                                                               systems_.determinants, index);
      if (step != 0) systems_.record_failure(index, step);
    }
  }

  const factors::Systems<T>& systems_;
  const FactorKernels<Real>& kernels_;
  const InverseKernels<Real>& shared_;
  int n_;
};

}  // namespace

template <class T>
void FactorDriver<T>::solve(const factors::Systems<T>& systems, const Kernels& kernels) {
  const Factoring<T> work(systems, kernels);
  work.fits_lanes() ? work.in_lanes(/*is_cholesky=*/false) : work.solve_in_columns();
}

template <class T>
void FactorDriver<T>::cholesky(const factors::Systems<T>& systems, const Kernels& kernels) {
  const Factoring<T> work(systems, kernels);
  work.fits_lanes() ? work.in_lanes(/*is_cholesky=*/true) : work.cholesky_in_columns();
}

template struct FactorDriver<float>;
template struct FactorDriver<double>;
template struct FactorDriver<std::complex<float>>;
template struct FactorDriver<std::complex<double>>;

}  // namespace oarlock::cpu
