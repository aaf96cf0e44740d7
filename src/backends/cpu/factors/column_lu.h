// LU with partial pivoting for one matrix, with vectors that run down its columns.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/factors/block_swaps.h"
#include "backends/cpu/factors/column_steps.h"
#include "backends/cpu/inverse/pivot_search.h"

OARLOCK_BEGIN_TARGET

/// Its functions are those of FactorKernels.
template <class N>
class ColumnLu : ColumnSteps<N> {
  using Base = ColumnSteps<N>;
  using Base::add_block, Base::column, Base::read, Base::broadcast, Base::write, Base::vector_of,
      Base::depths;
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
      if constexpr (kPicksLanes) {
        if (swaps && end_row - vector_of(block) <= kMostSwappedVectors * kWidth) {
          own.swap_and_substitute(block, end_row, targets);
          continue;
        }
      }
      if (swaps) own.swap_rows(block, targets);
      own.substitute_down(block, end_row, targets);
    }
  }

  static void solve_upper(const Matrix& matrix, int first, int end, Targets<Real> targets) {
    const ColumnLu own(matrix);
    for (int block = end - kColumnsPerStep; block >= first; block -= kColumnsPerStep) {
      own.substitute_up(block, first, targets);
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
      Pivot<N> pivot(pivots[step]);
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

  OARLOCK_INLINE void read_factors(int block, const Real* targets, Factors& factors) const {
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        factors[step][index] = broadcast(targets + index * next_ + block + step);
      }
    }
  }

  /// Adds step `from` of the factors, times the block's entry, to step `to`.
  OARLOCK_INLINE void carry(int block, int from, int to, Factors& factors) const {
    const N entry = broadcast(column(block + from) + block + to);
    OARLOCK_UNROLL
    for (int index = 0; index < kTargets; ++index) {
      factors[to][index].add_product(entry, factors[from][index]);
    }
  }

  OARLOCK_INLINE void carry_down(int block, Factors& factors) const {
    OARLOCK_UNROLL
    for (int to = 1; to < kColumnsPerStep; ++to) {
      OARLOCK_UNROLL
      for (int from = 0; from < to; ++from) {
        carry(block, from, to, factors);
      }
    }
  }

  /// A vector of a block's columns of L, times the inverse of the block's triangle, so that the
  /// targets need no substitution. The block's own rows are made from zeros with it.
  OARLOCK_INLINE void read_solved(int block, int row, bool is_top,
                                  N (&solved)[kColumnsPerStep]) const {
    const V depth = depths(row, block);
    OARLOCK_UNROLL
    for (int step = kColumnsPerStep - 1; step >= 0; --step) {
      N own = read(column(block + step) + row);
      if (is_top) {
        own = N::choose(depth == static_cast<Real>(step), N{{splat(Real{1})}},
                        N::choose(depth >= kColumnsPerStep, own, N{}));
      }
      OARLOCK_UNROLL
      for (int later = kColumnsPerStep - 1; later > step; --later) {
        own.add_product(solved[later], broadcast(column(block + step) + block + later));
      }
      solved[step] = own;
    }
  }

  /// swap_rows and substitute_down, in one pass. The block's columns stay in registers.
  template <int kVectors = 1>
  OARLOCK_INLINE void swap_and_substitute(int block, int end_row, Targets<Real> targets) const {
    const int top = vector_of(block);
    if constexpr (kVectors < kMostSwappedVectors) {
      if (end_row - top > kVectors * kWidth)
        return swap_and_substitute<kVectors + 1>(block, end_row, targets);
    }
    const BlockSwaps<Real, kVectors> swaps(matrix_.pivots, block, top);
    N solved[kVectors][kColumnsPerStep];
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      read_solved(block, top + vector * kWidth, vector == 0, solved[vector]);
    }
    const V depth = depths(top, block);
    const auto is_own = absolute(depth - Real{kColumnsPerStep - 1} / 2) < Real{kColumnsPerStep} / 2;
    Real* planes = targets.planes;
    for (int target = 0; target < targets.count; ++target, planes += next_) {
      const N first = read(planes + top);
      N factors[kColumnsPerStep];
      OARLOCK_UNROLL
      for (int step = 0; step < kColumnsPerStep; ++step) {
        factors[step] = broadcast(planes + swaps.sources[step]);
      }
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Real* const place = planes + top + vector * kWidth;
        N sum = vector == 0 ? first : read(place);
        OARLOCK_UNROLL
        for (int part = 0; part < N::kParts; ++part) {
          sum.part[part] = swaps.swapped(vector, sum.part[part], first.part[part]);
        }
        if (vector == 0) sum = N::choose(is_own, N{}, sum);
        OARLOCK_UNROLL
        for (int step = 0; step < kColumnsPerStep; ++step) {
          sum.add_product(solved[vector][step], factors[step]);
        }
        write(sum, place);
      }
    }
  }

  /// Takes a block's steps on the rows up to `end_row`. Its own triangle is solved in registers,
  /// as a step through memory would wait for the last one's store.
  OARLOCK_INLINE void substitute_down(int block, int end_row, Targets<Real> targets) const {
    const int top = vector_of(block);
    for (int target = 0; target < targets.count; target += kTargets) {
      Real* const planes = targets.planes + target * next_;
      Factors factors;
      read_factors(block, planes, factors);
      carry_down(block, factors);
      add_block(
          block, factors, planes, top,
          top + kBlockRows, [&](const N& source, int row, int step) __attribute__((always_inline)) {
            return N::choose(depths(row, block) > static_cast<Real>(step), source, N{});
          });
      add_block(block, factors, planes, top + kBlockRows, end_row);
    }
  }

  /// Substitutes back through a block's rows, and updates those from `first_row` on.
  OARLOCK_INLINE void substitute_up(int block, int first_row, Targets<Real> targets) const {
    const int top = vector_of(block);
    N negated_reciprocals[kColumnsPerStep] = {};
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      const int k = block + step;
      if (k < matrix_.n)
        negated_reciprocals[step] = -Pivot<N>(broadcast(column(k) + k)).reciprocal();
    }
    for (int target = 0; target < targets.count; target += kTargets) {
      Real* const planes = targets.planes + target * next_;
      // They become minus the solutions.
      Factors factors;
      read_factors(block, planes, factors);
      OARLOCK_UNROLL
      for (int from = kColumnsPerStep - 1; from >= 0; --from) {
        OARLOCK_UNROLL
        for (N& factor : factors[from]) {
          factor = factor * negated_reciprocals[from];
        }
        OARLOCK_UNROLL
        for (int to = 0; to < from; ++to) {
          carry(block, from, to, factors);
        }
      }
      OARLOCK_UNROLL
      for (int row = top; row < top + kBlockRows; row += kWidth) {
        const V depth = depths(row, block);
        OARLOCK_UNROLL
        for (int index = 0; index < kTargets; ++index) {
          N entries = read(planes + index * next_ + row);
          OARLOCK_UNROLL
          for (int step = 0; step < kColumnsPerStep; ++step) {
            const N above = N::choose(depth < 0, read(column(block + step) + row), N{});
            entries.add_product(above, factors[step][index]);
            entries = N::choose(depth == static_cast<Real>(step), -factors[step][index], entries);
          }
          write(entries, planes + index * next_ + row);
        }
      }
      add_block(block, factors, planes, first_row, top);
    }
  }
};

OARLOCK_END_TARGET
