// LU with partial pivoting for one matrix, with vectors that run down its columns.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/factors/column_steps.h"
#include "backends/cpu/inverse/pivot_search.h"

OARLOCK_BEGIN_TARGET

/// Its functions are those of FactorKernels.
template <class N>
class ColumnLu : ColumnSteps<N> {
  using Base = ColumnSteps<N>;
  using Base::column, Base::read, Base::broadcast, Base::write, Base::vector_of, Base::depths;
  using Base::matrix_, Base::next_, Base::kWidth, Base::kTargets;
  using typename Base::Factors;
  using V = typename N::V;
  using Real = typename N::Real;
  using Matrix = ColumnMatrix<Real>;

 public:
  using Base::Base;

  static bool factor(const Matrix& matrix, int first, int end, bool keeps_order) {
    const ColumnLu own(matrix);
    for (int block = first; block < end; block += kColumnsPerStep) {
      own.fetch_ahead(block);
      if (!own.eliminate_block(block)) return false;
      if (keeps_order) own.swap_rows(block, {own.column(first), block - first});
      const int later = block + kColumnsPerStep;
      solve_lower(matrix, block, later, matrix.height, {own.column(later), end - later}, true);
    }
    return true;
  }

  static OARLOCK_NOINLINE void solve_lower(const Matrix& matrix, int first, int end, int end_row,
                                           Targets<Real> targets, bool swaps) {
    const ColumnLu own(matrix);
    for (int block = first; block < end; block += kColumnsPerStep) {
      if (swaps) own.swap_rows(block, targets);
      own.substitute_down(block, targets);
      const int below = vector_of(block) + kBlockRows;
      for (int target = 0; target < targets.count && below < end_row; target += kTargets) {
        Real* const planes = targets.planes + target * own.next_;
        Factors factors;
        own.template read_factors<false>(block, planes, factors);
        own.add_block(block, factors, planes, below, end_row);
      }
    }
  }

  static void solve_upper(const Matrix& matrix, int first, int end, Targets<Real> targets) {
    const ColumnLu own(matrix);
    for (int block = end - kColumnsPerStep; block >= first; block -= kColumnsPerStep) {
      own.substitute_up(block, targets);
      for (int target = 0; target < targets.count; target += kTargets) {
        Real* const planes = targets.planes + target * own.next_;
        Factors factors;
        own.template read_factors<true>(block, planes, factors);
        own.add_block(block, factors, planes, first, vector_of(block));
      }
    }
  }

  static Real largest_upper(const Matrix& matrix) {
    const ColumnLu own(matrix);
    V most{};
    for (int k = 0; k < matrix.n; ++k) {
      const int last = vector_of(k);
      V sizes = depths(last, k) <= 0 ? own.read(own.column(k) + last).size() : V{};
      for (int row = 0; row < last; row += kWidth) {
        sizes = max(sizes, own.read(own.column(k) + row).size());
      }
      most = max(most, sizes);
    }
    return max_across(most)[0];
  }

 private:
  /// The rows of the whole vectors that hold a block's own.
  static constexpr int kBlockRows = std::max(kWidth, kColumnsPerStep);

  OARLOCK_INLINE void swap_rows(int first, int end, Targets<Real> targets) const {
    const int64_t stride = matrix_.stride;
    for (int k = first; k < end; ++k) {
      const int64_t offset = matrix_.pivots[k] - k;
      Real* plane = targets.planes + k;
      for (int done = 0; offset != 0 && done < targets.count * N::kParts; done += kColumnsPerStep) {
        OARLOCK_UNROLL
        for (int own = 0; own < kColumnsPerStep; ++own, plane += stride) {
          swap_reals(plane, plane + offset);
        }
      }
    }
  }
  OARLOCK_INLINE void swap_rows(int block, Targets<Real> targets) const {
    swap_rows(block, block + kColumnsPerStep, targets);
  }

  /// Takes the steps of one block, on its own columns. Each pass also finds the next pivot.
  [[nodiscard]] OARLOCK_INLINE bool eliminate_block(int block) const {
    const V open = splat(std::numeric_limits<Real>::max());
    const V closed = splat(Real{-1});
    const int top = vector_of(block);
    const auto first_rows = lane_numbers<V>() + static_cast<Lane<WordsOf<V>>>(top);
    PivotSearch<N> search(matrix_.height);
    auto rows = first_rows;
    V depth = depths(top, block);
    for (int row = top; row < matrix_.height; row += kWidth, rows += kWidth, depth += kWidth) {
      search.add(read(column(block) + row), depth >= 0 ? open : closed, rows);
    }
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      const int k = block + step;
      if (k == matrix_.n) break;
      const int chosen = search.take();
      if (chosen < 0) return false;
      matrix_.pivots[k] = chosen;
      // The swap is made by blends, as a vector's load would have to wait for a scalar's store.
      N pivots[kColumnsPerStep];
      N displaced[kColumnsPerStep];
      OARLOCK_UNROLL
      for (int own = 0; own < kColumnsPerStep; ++own) {
        pivots[own] = broadcast(column(block + own) + chosen);
        displaced[own] = broadcast(column(block + own) + k);
      }
      if (!std::isfinite(pivots[step].size()[0])) return false;
      const Pivot<N> pivot(pivots[step]);
      const auto pass = [&](int row, auto is_top) __attribute__((always_inline)) {
        const auto is_chosen = rows == static_cast<Lane<WordsOf<V>>>(chosen);
        N multipliers{};
        OARLOCK_UNROLL
        for (int own = step; own < kColumnsPerStep; ++own) {
          Real* const place = column(block + own) + row;
          N entries = N::choose(is_chosen, displaced[own], read(place));
          if (is_top) entries = N::choose(depth == 0, pivots[own], entries);
          if (own == step) {
            multipliers = pivot.multiplier(entries);
            entries = is_top ? N::choose(depth > 0, multipliers, entries) : multipliers;
            if (is_top) multipliers = N::choose(depth > 0, multipliers, N{});
          } else {
            entries.add_product(multipliers, pivots[own]);
          }
          write(entries, place);
          if (own == step + 1)
            search.add(entries, is_top ? (depth > 0 ? open : closed) : open, rows);
        }
      };
      rows = first_rows;
      depth = depths(top, k);
      int row = top;
      for (; row < top + kBlockRows; row += kWidth, rows += kWidth, depth += kWidth) {
        pass(row, std::true_type());
      }
      for (; row < matrix_.height; row += kWidth, rows += kWidth) {
        pass(row, std::false_type());
      }
      for (int plane = 0; plane < step * N::kParts; ++plane) {
        Real* const earlier = column(block) + plane * matrix_.stride;
        std::swap(earlier[k], earlier[chosen]);
      }
    }
    return true;
  }

  template <bool kNegates>
  OARLOCK_INLINE void read_factors(int block, const Real* targets, Factors& factors) const {
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        const N entry = broadcast(targets + index * next_ + block + step);
        factors[step][index] = kNegates ? -entry : entry;
      }
    }
  }

  /// Takes a block's steps on the vectors that hold its own rows. The targets' chains of steps
  /// overlap, as each step is taken for all of them before the next.
  OARLOCK_INLINE void substitute_down(int block, Targets<Real> targets) const {
    for (int k = block; k < block + kColumnsPerStep; ++k) {
      for (int row = vector_of(k); row < vector_of(block) + kBlockRows; row += kWidth) {
        const N multipliers = N::choose(depths(row, k) > 0, read(column(k) + row), N{});
        for_each_target(
            targets, [&](Real * target) __attribute__((always_inline)) {
              N entries = read(target + row);
              entries.add_product(multipliers, broadcast(target + k));
              write(entries, target + row);
            });
      }
    }
  }

  OARLOCK_INLINE void substitute_up(int block, Targets<Real> targets) const {
    for (int k = std::min(block + kColumnsPerStep, matrix_.n) - 1; k >= block; --k) {
      const N reciprocal = Pivot<N>(broadcast(column(k) + k)).reciprocal();
      for (int row = vector_of(block); row <= k; row += kWidth) {
        const V depth = depths(row, k);
        const N above = N::choose(depth < 0, -read(column(k) + row), N{});
        for_each_target(
            targets, [&](Real * target) __attribute__((always_inline)) {
              const N solved = broadcast(target + k) * reciprocal;
              N entries = read(target + row);
              entries.add_product(above, solved);
              write(N::choose(depth == 0, solved, entries), target + row);
            });
      }
    }
  }

  template <class Visit>
  OARLOCK_INLINE void for_each_target(Targets<Real> targets, const Visit& visit) const {
    Real* target = targets.planes;
    for (int done = 0; done < targets.count; done += kColumnsPerStep) {
      OARLOCK_UNROLL
      for (int own = 0; own < kColumnsPerStep; ++own, target += next_) {
        visit(target);
      }
    }
  }
};

OARLOCK_END_TARGET
