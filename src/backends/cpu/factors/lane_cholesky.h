// Cholesky's method for small matrices, one to a lane.
#pragma once

#include "backends/cpu/factors/lane_groups.h"
#include "backends/cpu/prefetch.h"

OARLOCK_BEGIN_TARGET

/// kOrder is the job's order, or 0 for any.
template <class N, int kOrder>
class LaneCholesky {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  explicit OARLOCK_INLINE LaneCholesky(const FactorJob<Real>& job)
      : job_(job),
        a_(job.scratch),
        probes_(a_ + n() * row()),
        diagonal_(probes_ + n() * kProbeRow) {}

  /// Returns each lane's doubt.
  OARLOCK_INLINE V run(int64_t group) {
    using enum factors::Doubt;
    constexpr int kCount = kOrder * kOrder * N::kParts;
    const int count = n() * n() * N::kParts;
    const int reals = count * kLanes<Real>;
    const Real* const from = job_.from + group * reals;
    Real* const to = job_.to + group * reals;
    if constexpr (kOrder != 0) {
      prefetch(from + kAheadReals, reals);
    } else {
      ahead_.clear();
      ahead_.add(to, reals);
      ahead_.add(from + reals, reals);
    }
    move_entries<kCount, /*kLoads=*/true>(from, count, a_);
    V doubt{};
    V determinant = splat(Real{1});
    for_each_step<kOrder>(
        n(), [&](int k) __attribute__((always_inline)) {
          const V entry = load(at(k, k));
          store(diagonal_ + k * kLanes<Real>, entry);
          const V pivot = find_column(k);
          const V share = pivot / entry;
          determinant *= share;
          doubt = share > Trust::kLeastShare ? doubt : max(doubt, splat_doubt<Real>(kSingularity));
          doubt = pivot > Trust::kLeastPivot ? doubt : splat_doubt<Real>(kArithmetic);
        });
    if constexpr (kOrder != 0) prefetch(to + kAheadReals, reals);
    move_entries<kCount, /*kLoads=*/false>(a_, count, to);
    const V unproved =
        determinant > Trust::kLeastDeterminant ? V{} : splat_doubt<Real>(kSingularity);
    if (!any_nonzero(unproved)) return doubt;
    const V probed = LaneCholesky<N, 0>(job_).probe();
    return probed < Trust::kMostProbeSquares ? doubt : max(doubt, unproved);
  }

  /// The squares of the probes' solutions, for the matrix as it would be with a diagonal of ones.
  [[nodiscard]] OARLOCK_NOINLINE V probe() const {
    N sums[factors::kProbes];
    const auto finish_row = [&](int k, int first, int end) __attribute__((always_inline)) {
      for (int other = first; other < end; ++other) {
        const N factor = other < k ? -N::read(at(k, other)) : -N::read(at(other, k)).conjugate();
        OARLOCK_UNROLL
        for (int own = 0; own < factors::kProbes; ++own) {
          sums[own].add_product(factor, N::read(probes_ + other * kProbeRow + own * kEntry<N>));
        }
      }
      const V reciprocal = 1 / load(at(k, k));
      OARLOCK_UNROLL
      for (int own = 0; own < factors::kProbes; ++own) {
        sums[own] = sums[own] * reciprocal;
        sums[own].write(probes_ + k * kProbeRow + own * kEntry<N>);
      }
    };
    for (int k = 0; k < n(); ++k) {
      const V root = square_root(load(diagonal_ + k * kLanes<Real>));
      store(diagonal_ + k * kLanes<Real>, root);
      for (int own = 0; own < factors::kProbes; ++own) {
        sums[own] = N{{root * job_.probes[k * factors::kProbes + own]}};
      }
      finish_row(k, 0, k);
    }
    V squares{};
    for (int k = n() - 1; k >= 0; --k) {
      for (int own = 0; own < factors::kProbes; ++own) {
        sums[own] = N::read(probes_ + k * kProbeRow + own * kEntry<N>);
      }
      finish_row(k, k + 1, n());
      for (const N& sum : sums) {
        squares += (sum * load(diagonal_ + k * kLanes<Real>)).squared_modulus();
      }
    }
    return squares;
  }

 private:
  using Trust = factors::Trust<Real>;
  static constexpr int64_t kProbeRow = factors::kProbes * kEntry<N>;
  static constexpr int kAheadReals = 2048 / sizeof(Real);

  [[nodiscard]] OARLOCK_INLINE int n() const { return kOrder != 0 ? kOrder : job_.n; }
  [[nodiscard]] OARLOCK_INLINE int64_t row() const { return n() * kEntry<N>; }
  [[nodiscard]] OARLOCK_INLINE Real* at(int down, int across) const {
    return a_ + down * row() + across * kEntry<N>;
  }

  /// Writes column k of the factor from those before it, and returns its pivot.
  OARLOCK_INLINE V find_column(int k) {
    V pivot = load(at(k, k));
    for (int earlier = 0; earlier < k; ++earlier) {
      for (const V& part : N::read(at(k, earlier)).part) {
        pivot = multiply_add(-part, part, pivot);
      }
      N{}.write(at(earlier, k));
    }
    const V root = square_root(pivot);
    const V reciprocal = 1 / root;
    N{{root}}.write(at(k, k));
    for_each_tile<4>(
        n() - 1 - k, [&](int first, auto count) __attribute__((always_inline)) {
          if constexpr (kOrder == 0) ahead_.issue();
          Real* const rows = at(k + 1 + first, 0);
          constexpr int kCount = decltype(count)::value;
          N sums[kCount];
          OARLOCK_UNROLL
          for (int own = 0; own < kCount; ++own) {
            sums[own] = N::read(rows + own * row() + k * kEntry<N>);
          }
          for (int earlier = 0; earlier < k; ++earlier) {
            const N factor = -N::read(at(k, earlier)).conjugate();
            OARLOCK_UNROLL
            for (int own = 0; own < kCount; ++own) {
              sums[own].add_product(factor, N::read(rows + own * row() + earlier * kEntry<N>));
            }
          }
          OARLOCK_UNROLL
          for (int own = 0; own < kCount; ++own) {
            (sums[own] * reciprocal).write(rows + own * row() + k * kEntry<N>);
          }
        });
    return pivot;
  }

  const FactorJob<Real> job_;
  Real* const a_;
  Real* const probes_;
  /// The input's.
  Real* const diagonal_;
  PrefetchQueue ahead_;
};

OARLOCK_END_TARGET
