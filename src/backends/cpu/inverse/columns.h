// One matrix at a time, with vectors that run down its columns.
//
// Step k of Gauss-Jordan elimination replaces column k with multipliers, and then each other column
// c with c + multipliers * c[pivot row], where the pivot row's own entry counts as 0 in the first
// term. Several steps together have the same form, with a product for each.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/inverse/lane_moves.h"
#include "backends/cpu/inverse/micro_kernels.h"
#include "backends/cpu/inverse/pivot_search.h"

OARLOCK_BEGIN_TARGET

template <class N>
typename N::Real load_rows(const ColumnMatrix<typename N::Real>& matrix, int first,
                           const typename N::Real* const* rows) {
  const auto squares = lists_to_lanes<false, typename N::Real>(
      matrix.n * N::kParts, [rows](int lane) { return rows[lane]; },
      [planes = matrix.planes + first, stride = matrix.stride](int plane) {
        return planes + plane * stride;
      });
  return sum_across(squares)[0];
}

template <class N>
typename N::Real store_rows(const ColumnMatrix<typename N::Real>& matrix, int first,
                            const int32_t* order, typename N::Real* const* rows) {
  const auto squares = lanes_to_lists<false, typename N::Real>(
      matrix.n * N::kParts, [rows](int lane) { return rows[lane]; },
      [planes = matrix.planes + first, stride = matrix.stride, order](unsigned plane) {
        return planes + (order[plane / N::kParts] * N::kParts + plane % N::kParts) * stride;
      });
  return sum_across(squares)[0];
}

template <class N>
typename N::Real one_norm(const ColumnMatrix<typename N::Real>& matrix) {
  typename N::V most{};
  typename N::V probe{};
  for (int column = 0; column < matrix.n; ++column) {
    const auto* entries = matrix.planes + column * N::kParts * matrix.stride;
    typename N::V sum{};
    for (int row = 0; row < matrix.height; row += kLanes<typename N::Real>) {
      sum += N::read(entries + row, matrix.stride).modulus();
    }
    most = max(most, sum_across(sum));
    probe += nan_unless_finite(most);
  }
  return most[0] + probe[0];
}

template <class N>
class ColumnElimination {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  explicit ColumnElimination(const ColumnMatrix<Real>& matrix) : matrix_(matrix) {}

  OARLOCK_INLINE bool run(int first, int end) const {
    for (int block = first; block < end; block += kColumnsPerStep) {
      if (!eliminate_block(block)) return false;
      for (int target = block + kColumnsPerStep; target < end; target += kTargets) {
        apply_block(block, target);
      }
      for (int target = first; target < block; target += kTargets) {
        apply_block(block, target);
      }
    }
    return true;
  }

 private:
  static constexpr int kWidth = kLanes<Real>;
  // The pivot rows' entries in this many columns take half of the registers.
  static constexpr int kTargets = kRegisters / 2 / kColumnsPerStep / N::kParts;

  [[nodiscard]] OARLOCK_INLINE Real* column(int number) const {
    return matrix_.planes + number * N::kParts * matrix_.stride;
  }

  /// Takes the steps of one block, on its own columns. Each pass also finds the next pivot.
  [[nodiscard]] OARLOCK_INLINE bool eliminate_block(int block) const {
    constexpr int kOthers = kColumnsPerStep - 1;
    const int64_t stride = matrix_.stride;
    PivotSearch<N> search(matrix_.height);
    WordsOf<V> rows = lane_numbers<V>();
    for (int row = 0; row < matrix_.height; row += kWidth, rows += kWidth) {
      search.add(N::read(column(block) + row, stride), load(matrix_.stamps + row), rows);
    }
    for (int k = block; k < std::min(block + kColumnsPerStep, matrix_.n); ++k) {
      const int chosen = search.take();
      if (chosen < 0) return false;
      matrix_.pivots[k] = chosen;
      Real* const own = column(k);
      const N entry = N::broadcast(own + chosen, stride);
      if (!std::isfinite(entry.size()[0])) return false;
      *matrix_.largest_pivot = std::max(*matrix_.largest_pivot, entry.size()[0]);
      Pivot<N> pivot(entry);
      Real* others[kOthers];
      N factors[kOthers];
      OARLOCK_UNROLL
      for (int other = 0; other < kOthers; ++other) {
        others[other] = column(block + static_cast<unsigned>(k + 1 + other) % kColumnsPerStep);
        factors[other] = N::broadcast(others[other] + chosen, stride);
      }

      rows = lane_numbers<V>();
      for (int row = 0; row < matrix_.height; row += kWidth, rows += kWidth) {
        const auto is_pivot = rows == static_cast<Lane<WordsOf<V>>>(chosen);
        const V stamps = is_pivot ? splat(static_cast<Real>(-1 - k)) : load(matrix_.stamps + row);
        const N multipliers =
            N::choose(is_pivot, pivot.reciprocal(), pivot.multiplier(N::read(own + row, stride)));
        OARLOCK_UNROLL
        for (int other = 0; other < kOthers; ++other) {
          N entries = N::choose(is_pivot, N{}, N::read(others[other] + row, stride));
          entries.add_product(multipliers, factors[other]);
          entries.write(others[other] + row, stride);
          if (other == 0) search.add(entries, stamps, rows);
        }
        multipliers.write(own + row, stride);
        store(matrix_.stamps + row, stamps);
      }
    }
    return true;
  }

  /// Takes the steps of the latest block on kTargets other columns.
  OARLOCK_INLINE void apply_block(int block, int target) const {
    const int64_t stride = matrix_.stride;
    const int64_t next = stride * N::kParts;
    const Real* const multipliers = column(block);
    Real* const targets = column(target);
    N factors[kColumnsPerStep][kTargets];
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      const Real* entries = targets + matrix_.pivots[block + step];
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        factors[step][index] = N::broadcast(entries + index * next, stride);
      }
    }
    const V earlier = splat(static_cast<Real>(-1 - block));
    for (int row = 0; row < matrix_.height; row += kWidth) {
      const auto stays = load(matrix_.stamps + row) > earlier;
      N sums[kTargets];
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        sums[index] = N::choose(stays, N::read(targets + index * next + row, stride), N{});
      }
      OARLOCK_UNROLL
      for (int step = 0; step < kColumnsPerStep; ++step) {
        const N multiplier = N::read(multipliers + step * next + row, stride);
        OARLOCK_UNROLL
        for (int index = 0; index < kTargets; ++index) {
          sums[index].add_product(multiplier, factors[step][index]);
        }
      }
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        sums[index].write(targets + index * next + row, stride);
      }
    }
  }

  const ColumnMatrix<Real> matrix_;
};

template <class N>
bool eliminate(const ColumnMatrix<typename N::Real>& matrix, int first, int end) {
  return ColumnElimination<N>(matrix).run(first, end);
}

OARLOCK_END_TARGET
