// LU with partial pivoting for small matrices, one to a lane.
#pragma once

#include <limits>

#include "backends/cpu/factors/lane_determinant.h"
#include "backends/cpu/factors/lane_groups.h"
#include "backends/cpu/prefetch.h"

OARLOCK_BEGIN_TARGET

/// kOrder is the job's order, or 0 for any. With an order, there is at most one right-hand side,
/// and the determinant does for the probes.
template <class N, int kOrder>
class LaneLu {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  explicit OARLOCK_INLINE LaneLu(const FactorJob<Real>& job)
      : job_(job),
        a_(job.scratch),
        probes_(a_ + n() * row()),
        b_(probes_ + n() * kProbeRow),
        trust_(n()) {}

  /// Returns each lane's doubt.
  OARLOCK_INLINE V run(int64_t group) {
    const int count = n() * n() * N::kParts;
    const int sides = n() * job_.columns * N::kParts;
    const int64_t lane = group * kLanes<Real>;
    const Real* const from = job_.from + lane * count;
    if constexpr (kOrder != 0) {
      prefetch(from + kAheadReals, count * kLanes<Real>);
    } else {
      ahead_.clear();
      ahead_.add(from + count * kLanes<Real>, count * kLanes<Real>);
    }
    const V squares = move_entries<kOrder * kOrder * N::kParts, true>(from, count, a_);
    if (sides != 0) move_entries<kOrder * N::kParts, true>(job_.other + lane * sides, sides, b_);
    for (int place = 0; kOrder == 0 && place < n() * factors::kProbes; ++place) {
      N{{splat(job_.probes[place])}}.write(probes_ + place * kEntry<N>);
    }

    V least = splat(std::numeric_limits<Real>::max());
    V largest{};
    const V unit = 1 / squares;
    V volume = splat(Real{1});
    LaneDeterminant<N> determinant;
    const bool wants_determinant = job_.determinants.values != nullptr;
    for_each_step<kOrder>(
        n(), [&](int k) __attribute__((always_inline)) {
          LanePivot<N> found(a_ + k * kEntry<N>, row(), k, n());
          least = min(least, found.size);
          if constexpr (kOrder != 0) volume *= found.size * found.size * unit;
          if (wants_determinant) {
            determinant.multiply(
                N::choose(found.choice == static_cast<Real>(k), found.best, -found.best));
          }
          largest = max(largest, take_step(k, found));
        });
    if (wants_determinant) determinant.put_aside(job_.determinants, group);

    V probed;
    if constexpr (kOrder != 0) {
      probed = unit / (volume * kLeastOverVolume);
    } else {
      probed = substitute<factors::kProbes>(probes_, kProbeRow);
    }
    for_each_side([&](Real * columns, int64_t stride, auto width) __attribute__((always_inline)) {
      probed += nan_unless_finite(substitute<decltype(width)::value>(columns, stride));
    });
    if (sides != 0) move_entries<kOrder * N::kParts, false>(b_, sides, job_.to + lane * sides);
    return judge(squares, probed, least, largest);
  }

 private:
  using Trust = factors::Trust<Real>;
  static constexpr int64_t kProbeRow = factors::kProbes * kEntry<N>;
  static constexpr int kAheadReals = 2048 / sizeof(Real);
  /// For a matrix whose squares add up to 1, the least singular value's square is at least this
  /// times the determinant's.
  static constexpr Real kLeastOverVolume = [] {
    Real power = 1;
    for (int factor = 1; factor < kOrder; ++factor) {
      power *= kOrder - 1;
    }
    return power;
  }();

  [[nodiscard]] OARLOCK_INLINE int n() const { return kOrder != 0 ? kOrder : job_.n; }
  [[nodiscard]] OARLOCK_INLINE int64_t row() const { return n() * kEntry<N>; }

  /// Calls visit(columns, stride, Constant<count>) for tiles of the right-hand sides.
  template <class Visit>
  OARLOCK_INLINE void for_each_side(const Visit& visit) const {
    if constexpr (kOrder != 0) {
      if (job_.columns != 0) visit(b_, kEntry<N>, Constant<1>());
    } else {
      for_each_tile<kSweepColumns<N>>(
          job_.columns, [&](int first, auto count) __attribute__((always_inline)) {
            visit(b_ + first * kEntry<N>, job_.columns * kEntry<N>, count);
          });
    }
  }

  /// It leaves the pivot's reciprocal on the diagonal, and returns the largest size in U's row.
  OARLOCK_INLINE V take_step(int k, const LanePivot<N>& found) {
    Real* const own = a_ + k * kEntry<N>;
    Pivot<N> pivot(found.best);
    found.write_multipliers(pivot, own, row(), k, n(), own);
    pivot.reciprocal().write(own + k * row());
    const auto sweep = [&](Real * columns, int64_t stride, auto count)
        __attribute__((always_inline)) {
      constexpr int kCount = decltype(count)::value;
      LaneSweep<N, kCount> done(columns, stride, k, n(), found.choice, own, row());
      V most{};
      OARLOCK_UNROLL
      for (int column = 0; column < kCount; ++column) {
        done.pivots[column].write(columns + k * stride + column * kEntry<N>);
        most = max(most, done.pivots[column].size());
      }
      return most;
    };
    if constexpr (kOrder == 0) ahead_.issue();
    V largest = found.size;
    for_each_tile<kSweepColumns<N>>(
        n() - 1 - k, [&](int first, auto count) __attribute__((always_inline)) {
          largest = max(largest, sweep(own + (first + 1) * kEntry<N>, row(), count));
        });
    if constexpr (kOrder == 0) sweep(probes_, kProbeRow, Constant<factors::kProbes>());
    for_each_side(sweep);
    return largest;
  }

  /// Solves with U, and returns the solutions' squares.
  template <int kCount>
  OARLOCK_INLINE V substitute(Real* columns, int64_t stride) const {
    V squares{};
    for_each_step<kOrder>(
        n(), [&](int done) __attribute__((always_inline)) {
          const int k = n() - 1 - done;
          const Real* const upper = a_ + k * row();
          N sums[kCount];
          OARLOCK_UNROLL
          for (int column = 0; column < kCount; ++column) {
            sums[column] = N::read(columns + k * stride + column * kEntry<N>);
          }
          for (int later = n() - 1; later > k; --later) {
            const N factor = -N::read(upper + later * kEntry<N>);
            OARLOCK_UNROLL
            for (int column = 0; column < kCount; ++column) {
              sums[column].add_product(factor,
                                       N::read(columns + later * stride + column * kEntry<N>));
            }
          }
          OARLOCK_UNROLL
          for (int column = 0; column < kCount; ++column) {
            const N solved = sums[column] * N::read(upper + k * kEntry<N>);
            solved.write(columns + k * stride + column * kEntry<N>);
            squares += solved.squared_modulus();
          }
        });
    return squares;
  }

  /// As BlockedLu does it.
  [[nodiscard]] OARLOCK_INLINE V judge(V squares, V probed, V least, V largest) const {
    using enum factors::Doubt;
    const V size = max(largest * largest, squares);
    V doubt = size * probed < trust_.most_product ? V{} : splat_doubt<Real>(kSingularity);
    const V least_square = size * (Trust::kLeastShare * Trust::kLeastShare);
    doubt = least * least > least_square ? doubt : splat_doubt<Real>(kSingularity);
    const V spoiled = splat_doubt<Real>(kArithmetic);
    doubt = squares > Trust::kLeastSquares ? doubt : spoiled;
    doubt = squares < Trust::kMostSquares ? doubt : spoiled;
    doubt = least > Trust::kLeastPivot ? doubt : spoiled;
    doubt = largest * largest < squares * trust_.most_growth ? doubt : spoiled;
    // Only a NaN fails this. A zero pivot leaves one, and so do solutions that overflow.
    return probed >= 0 ? doubt : spoiled;
  }

  const FactorJob<Real> job_;
  Real* const a_;
  Real* const probes_;
  Real* const b_;
  const Trust trust_;
  PrefetchQueue ahead_;
};

template <class N>
bool solve_lanes(const FactorJob<typename N::Real>& job) {
  const bool trusts_all = factor_lanes<LaneLu, N>(job);
  const factors::Determinants determinants = job.determinants;
  for (int64_t group = 0; determinants.values != nullptr && group < job.groups; ++group) {
    LaneDeterminant<N>::finish(determinants, group);
  }
  return trusts_all;
}

OARLOCK_END_TARGET
