// A step of elimination on small matrices, one to a lane. Each lane picks its own pivot, so a swap
// is a compare and blends.
#pragma once

#include "backends/cpu/inverse/numbers.h"
#include "backends/cpu/tiles.h"

OARLOCK_BEGIN_TARGET

/// The reals in one entry of a group of matrices.
template <class N>
inline constexpr int64_t kEntry = N::kParts* kLanes<typename N::Real>;

/// How many columns a sweep down the rows takes: it holds two numbers for each.
template <class N>
inline constexpr int kSweepColumns = kRegisters / 4 / N::kParts;

/// The largest of a column's entries from row k down. The rows are `stride` apart.
template <class N>
struct LanePivot {
  using V = typename N::V;
  using Real = typename N::Real;

  OARLOCK_INLINE LanePivot(const Real* column, int64_t stride, int k, int n)
      : diagonal(N::read(column + k * stride)),
        best(diagonal),
        size(best.size()),
        choice(splat(static_cast<Real>(k))) {
    V number = choice;
    for (int row = k + 1; row < n; ++row) {
      number += 1;
      const N entry = N::read(column + row * stride);
      const auto larger = entry.size() > size;
      best = N::choose(larger, entry, best);
      choice = larger ? number : choice;
      size = max(entry.size(), size);
    }
  }

  /// Writes the multipliers for the rows below k, as they will lie after the swap.
  OARLOCK_INLINE void write_multipliers(const Pivot<N>& pivot, const Real* column, int64_t stride,
                                        int k, int n, Real* to) const {
    V number = splat(static_cast<Real>(n - 1));
    for (int row = n - 1; row > k; --row, number -= 1) {
      const N entry = N::choose(choice == number, diagonal, N::read(column + row * stride));
      pivot.multiplier(entry).write(to + row * stride);
    }
  }

  N diagonal;
  N best;
  V size;
  /// Its row.
  V choice;
};

/// Step k on kCount neighbouring columns, which swaps row k with the pivot's on the way.
template <class N, int kCount>
struct LaneSweep {
  using V = typename N::V;
  using Real = typename N::Real;

  /// Finds the pivot row's entries, and takes the step on the rows below k. Row k is left.
  OARLOCK_INLINE LaneSweep(Real* columns, int64_t stride, int k, int n, V choice,
                           const Real* multipliers, int64_t multiplier_stride) {
    N displaced[kCount];
    OARLOCK_UNROLL
    for (int column = 0; column < kCount; ++column) {
      pivots[column] = displaced[column] = N::read(columns + k * stride + column * kEntry<N>);
    }
    V number = splat(static_cast<Real>(k));
    for (int row = k + 1; row < n; ++row) {
      number += 1;
      OARLOCK_UNROLL
      for (int column = 0; column < kCount; ++column) {
        const N entry = N::read(columns + row * stride + column * kEntry<N>);
        pivots[column] = N::choose(choice == number, entry, pivots[column]);
      }
    }
    for (int row = n - 1; row > k; --row, number -= 1) {
      update(columns + row * stride, N::read(multipliers + row * multiplier_stride),
             [&](int column, const N& entry) {
               return N::choose(choice == number, displaced[column], entry);
             });
    }
  }

  /// Each of a row's entries becomes entry_at(column, itself) + multiplier * the pivot row's.
  template <class EntryAt>
  OARLOCK_INLINE void update(Real* row, const N& multiplier, const EntryAt& entry_at) const {
    OARLOCK_UNROLL
    for (int column = 0; column < kCount; ++column) {
      N entry = entry_at(column, N::read(row + column * kEntry<N>));
      entry.add_product(multiplier, pivots[column]);
      entry.write(row + column * kEntry<N>);
    }
  }

  N pivots[kCount];
};

OARLOCK_END_TARGET
