// Inverting small matrices, one to a lane.
#pragma once

#include "backends/cpu/inverse/lane_moves.h"
#include "backends/cpu/inverse/lane_proofs.h"
#include "backends/cpu/inverse/lane_steps.h"
#include "backends/cpu/inverse/micro_kernels.h"
#include "backends/cpu/prefetch.h"

OARLOCK_BEGIN_TARGET

/// NaN if an entry is.
template <class N>
OARLOCK_NOINLINE typename N::V lane_norms(const typename N::Real* a, int n) {
  typename N::V most{};
  typename N::V probe{};
  for (int column = 0; column < n; ++column) {
    typename N::V sum{};
    for (int row = 0; row < n; ++row) {
      sum += N::read(a + (row * n + column) * kEntry<N>).modulus();
    }
    most = max(most, sum);
    probe += sum;
  }
  return most + nan_unless_finite(probe);
}

/// Inverts in place, in registers. So few steps leave the pivots no room to grow.
template <class N, int kOrder>
OARLOCK_INLINE void invert_tiny(typename N::Real* entries) {
  using V = typename N::V;
  const auto swap_where = [](auto mask, N& first, N& second) __attribute__((always_inline)) {
    const N old = first;
    first = N::choose(mask, second, old);
    second = N::choose(mask, old, second);
  };
  N a[kOrder][kOrder];
  OARLOCK_UNROLL
  for (int row = 0; row < kOrder; ++row) {
    OARLOCK_UNROLL
    for (int column = 0; column < kOrder; ++column) {
      a[row][column] = N::read(entries + (row * kOrder + column) * kEntry<N>);
    }
  }

  // Row k trades places with each larger one in turn, so it ends up as the largest.
  decltype(V{} > V{}) swapped[kOrder][kOrder];
  OARLOCK_UNROLL
  for (int k = 0; k < kOrder; ++k) {
    OARLOCK_UNROLL
    for (int row = k + 1; row < kOrder; ++row) {
      swapped[k][row] = a[row][k].size() > a[k][k].size();
      OARLOCK_UNROLL
      for (int column = 0; column < kOrder; ++column) {
        swap_where(swapped[k][row], a[k][column], a[row][column]);
      }
    }
    Pivot<N> pivot(a[k][k]);
    OARLOCK_UNROLL
    for (int row = 0; row < kOrder; ++row) {
      if (row != k) a[row][k] = pivot.multiplier(a[row][k]);
    }
    a[k][k] = pivot.reciprocal();
    OARLOCK_UNROLL
    for (int column = 0; column < kOrder; ++column) {
      if (column == k) continue;
      OARLOCK_UNROLL
      for (int row = 0; row < kOrder; ++row) {
        if (row != k) a[row][column].add_product(a[row][k], a[k][column]);
      }
      a[k][column] = a[k][k] * a[k][column];
    }
  }

  OARLOCK_UNROLL
  for (int row = 0; row < kOrder; ++row) {
    OARLOCK_UNROLL
    for (int k = kOrder - 2; k >= 0; --k) {
      OARLOCK_UNROLL
      for (int other = kOrder - 1; other > k; --other) {
        swap_where(swapped[k][other], a[row][k], a[row][other]);
      }
    }
    OARLOCK_UNROLL
    for (int column = 0; column < kOrder; ++column) {
      a[row][column].write(entries + (row * kOrder + column) * kEntry<N>);
    }
  }
}

/// Gauss-Jordan elimination in place, for any order.
///
/// A step turns the first column into multipliers, and writes each one entry before the start of
/// the next row. Read from one entry further on, the matrix then has them as its last column, so
/// the other columns are always one contiguous range. After n steps all are in order again.
template <class N>
class LaneElimination {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  LaneElimination(Real* entries, int n, Real* choices)
      : a_(entries), n_(n), row_(n * kEntry<N>), choices_(choices) {}

  /// Returns the size of each lane's largest pivot. The result starts n entries after the input
  /// did.
  OARLOCK_INLINE V run(PrefetchQueue& ahead) {
    V largest{};
    for (int k = 0; k < n_; ++k) {
      ahead.issue();
      largest = max(largest, choose_pivot(k));
      a_ += kEntry<N>;
      for_each_tile<kSweepColumns<N>>(n_ - 1, [&](int first, auto count) {
        ahead.issue();
        update<count>(k, a_ + first * kEntry<N>);
      });
    }
    for_each_tile<kSweepColumns<N>>(
        n_, [&](int first, auto count) { undo_swaps<count>(a_ + first * row_); });
    return largest;
  }

 private:
  /// Records each lane's choice of row, writes the multipliers, and returns the pivots' sizes.
  OARLOCK_INLINE V choose_pivot(int k) const {
    LanePivot<N> found(a_, row_, k, n_);
    store(choices_ + k * kLanes<Real>, found.choice);
    Pivot<N> pivot(found.best);
    found.write_multipliers(pivot, a_, row_, k, n_, a_ + row_);
    pivot.reciprocal().write(a_ + (k + 1) * row_);
    for (int row = k - 1; row >= 0; --row) {
      pivot.multiplier(N::read(a_ + row * row_)).write(a_ + (row + 1) * row_);
    }
    return found.size;
  }

  /// Takes step k on some columns.
  template <int kCount>
  OARLOCK_INLINE void update(int k, Real* columns) const {
    const V choice = load(choices_ + k * kLanes<Real>);
    const Real* const multipliers = a_ + row_ - kEntry<N>;
    LaneSweep<N, kCount> sweep(columns, row_, k, n_, choice, multipliers, row_);
    sweep.update(columns + k * row_, N::read(multipliers + k * row_),
                 [](int, const N&) { return N{}; });
    for (int64_t place = 0; place < k * row_; place += row_) {
      sweep.update(columns + place, N::read(multipliers + place),
                   [](int, const N& entry) { return entry; });
    }
  }

  /// Swapping the input's rows has swapped the result's columns. This mends kCount rows.
  template <int kCount>
  OARLOCK_INLINE void undo_swaps(Real* rows) const {
    for (int k = n_ - 2; k >= 0; --k) {
      const V choice = load(choices_ + k * kLanes<Real>);
      N displaced[kCount];
      N found[kCount];
      OARLOCK_UNROLL
      for (int row = 0; row < kCount; ++row) {
        found[row] = displaced[row] = N::read(rows + row * row_ + k * kEntry<N>);
      }
      V number = splat(static_cast<Real>(k));
      for (int column = k + 1; column < n_; ++column) {
        number += 1;
        OARLOCK_UNROLL
        for (int row = 0; row < kCount; ++row) {
          Real* place = rows + row * row_ + column * kEntry<N>;
          const N entry = N::read(place);
          found[row] = N::choose(choice == number, entry, found[row]);
          N::choose(choice == number, displaced[row], entry).write(place);
        }
      }
      OARLOCK_UNROLL
      for (int row = 0; row < kCount; ++row) {
        found[row].write(rows + row * row_ + k * kEntry<N>);
      }
    }
  }

  Real* a_;
  const int n_;
  const int64_t row_;
  Real* const choices_;
};

/// Each lane's rcond, or 0 if neither second_look::is_trusted nor prove_lanes clears it.
template <class N, class Real = typename N::Real, class V = typename N::V>
OARLOCK_NOINLINE V trusted_rconds(int n, const Real* from, const Real* y, V a_norms,
                                  V largest_pivots, Real* room) {
  const V y_norms = lane_norms<N>(y, n);
  const V rconds = min(splat(Real{1}), 1 / (a_norms * y_norms));
  const V both_norms = a_norms + y_norms;
  V trust = both_norms < second_look::most_trusted_norm<Real>() ? splat(Real{1}) : V{};
  trust = largest_pivots <= a_norms * second_look::most_trusted_growth<Real>(n) ? trust : V{};
  const V conditions = max(a_norms, largest_pivots) * y_norms;
  trust = conditions < second_look::most_trusted_condition<Real>(n) ? trust : V{};
  if (any_nonzero(1 - trust)) {
    load_any_group(from, n * n * N::kParts, room);
    const V proved = prove_lanes<N>(room, y, n, room + n * n * kEntry<N>);
    trust = both_norms < kMostProvedNorm<Real> ? max(trust, proved) : trust;
  }
  return trust > 0 ? rconds : V{};
}

/// kOrder is the job's order, or 0 for any.
template <class N, int kOrder>
OARLOCK_NOINLINE bool invert_groups(const LaneJob<typename N::Real> job) {
  using Real = typename N::Real;
  using V = typename N::V;
  constexpr int kWidth = kLanes<Real>;
  constexpr int kCount = kOrder * kOrder * N::kParts;
  const int n = kOrder != 0 ? kOrder : job.n;
  const int count = n * n * N::kParts;
  const int64_t group_reals = int64_t{count} * kWidth;
  Real* const entries = job.scratch;
  Real* const results = kOrder != 0 ? entries : entries + n * kEntry<N>;
  Real* const room = results + group_reals + int64_t{n} * kWidth;
  constexpr int kAheadReals = 2048 / sizeof(Real);
  PrefetchQueue ahead;
  const SquaresBound<Real> bound(n);
  V doubts{};
  for (int64_t group = 0; group < job.groups; ++group) {
    const Real* from = job.from + group * group_reals;
    Real* to = job.to + group * group_reals;
    V a_squares;
    if constexpr (kOrder != 0) {
      prefetch(from + kAheadReals, static_cast<int>(group_reals));
      a_squares = move_group<kCount, /*kLoads=*/true>(from, entries);
    } else {
      a_squares = load_any_group(from, count, entries);
    }
    const V norms = job.rconds != nullptr ? lane_norms<N>(entries, n) : V{};
    V pivots{};
    V y_squares;
    if constexpr (kOrder != 0) {
      invert_tiny<N, kOrder>(entries);
      // Beside the input's, so many requests would fill the queue and hold up its loads.
      prefetch(to + kAheadReals, static_cast<int>(group_reals));
      y_squares = move_group<kCount, /*kLoads=*/false>(results, to);
    } else {
      ahead.clear();
      ahead.add(to, group_reals);
      ahead.add(from + group_reals, group_reals);
      pivots = LaneElimination<N>(entries, n, results + group_reals).run(ahead);
      y_squares = store_any_group(results, count, to);
    }
    const V one = splat(Real{1});
    if (job.rconds != nullptr) {
      const V rconds = trusted_rconds<N>(n, from, results, norms, pivots, room);
      store(job.rconds + group * kWidth, rconds);
      doubts = rconds == 0 ? one : doubts;
      continue;
    }
    doubts = a_squares * y_squares < bound.most_product ? doubts : one;
    if (kOrder == 0) doubts = pivots * pivots < a_squares * bound.most_growth ? doubts : one;
  }
  return !any_nonzero(doubts);
}

/// Up to this order the whole elimination is unrolled. Past it, the loops cost little more.
template <class N>
inline constexpr int kMostUnrolled = !kFusesMultiplyAdd ? 3
                                     : N::kParts == 1   ? 6
                                                        : 4;

template <class N, int kOrder = kMostUnrolled<N>>
bool invert_lanes(const LaneJob<typename N::Real>& job) {
  if constexpr (kOrder > 0) {
    if (job.n != kOrder) return invert_lanes<N, kOrder - 1>(job);
  }
  return invert_groups<N, kOrder>(job);
}

OARLOCK_END_TARGET
