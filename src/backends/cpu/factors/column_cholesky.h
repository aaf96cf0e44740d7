// Cholesky's method for one matrix, with vectors that run down its columns. What lies above the
// diagonal may be anything, and reaches no result.
#pragma once

#include <algorithm>

#include "backends/cpu/factors/column_steps.h"

OARLOCK_BEGIN_TARGET

/// Its functions are those of FactorKernels.
template <class N>
class ColumnCholesky : ColumnSteps<N> {
  using Base = ColumnSteps<N>;
  using Base::column, Base::read, Base::broadcast, Base::write, Base::vector_of, Base::depths;
  using Base::matrix_, Base::next_, Base::kWidth, Base::kTargets;
  using V = typename N::V;
  using Real = typename N::Real;

 public:
  using Base::Base;

  static int factor(const ColumnMatrix<Real>& matrix, int first, int end) {
    const ColumnCholesky own(matrix);
    for (int block = first; block < end; block += kColumnsPerStep) {
      own.fetch_ahead(block);
      if (const int step = own.eliminate_block(block); step != 0) return step;
      for (int target = block + kColumnsPerStep; target < end; target += kTargets) {
        own.apply_block(block, target);
      }
    }
    return 0;
  }

  static void solve_probes(const ColumnMatrix<Real>& matrix, Real* planes) {
    const ColumnCholesky own(matrix);
    for (int k = 0; k < matrix.n; ++k) {
      own.substitute_down(k, planes);
    }
    for (int k = matrix.n - 1; k >= 0; --k) {
      own.substitute_up(k, planes);
    }
  }

 private:
  [[nodiscard]] OARLOCK_INLINE int eliminate_block(int block) const {
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      const int k = block + step;
      if (k == matrix_.n) break;
      const V pivot = splat(column(k)[k]);
      if (!(pivot[0] > 0)) return k + 1;
      const V root = square_root(pivot);
      const V reciprocal = 1 / root;
      N factors[kColumnsPerStep];
      OARLOCK_UNROLL
      for (int own = step + 1; own < kColumnsPerStep; ++own) {
        factors[own] = -(broadcast(column(k) + block + own) * reciprocal).conjugate();
      }
      const auto update = [&](int row, const N& found) __attribute__((always_inline)) {
        write(found, column(k) + row);
        OARLOCK_UNROLL
        for (int own = step + 1; own < kColumnsPerStep; ++own) {
          N entries = read(column(block + own) + row);
          entries.add_product(found, factors[own]);
          write(entries, column(block + own) + row);
        }
      };
      const int top = vector_of(k);
      const V depth = depths(top, k);
      update(top, N::choose(depth > 0, read(column(k) + top) * reciprocal,
                            N{{depth == 0 ? root : V{}}}));
      for (int row = top + kWidth; row < matrix_.height; row += kWidth) {
        update(row, read(column(k) + row) * reciprocal);
      }
    }
    return 0;
  }

  OARLOCK_INLINE void apply_block(int block, int target) const {
    typename Base::Factors factors;
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        factors[step][index] = -broadcast(column(block + step) + target + index).conjugate();
      }
    }
    this->add_block(block, factors, column(target), vector_of(target), matrix_.height);
  }

  OARLOCK_INLINE void substitute_down(int k, Real* planes) const {
    const V reciprocal = 1 / splat(column(k)[k]);
    for (Real* probe = planes; probe < planes + factors::kProbes * next_; probe += next_) {
      const N solved = broadcast(probe + k) * reciprocal;
      for (int row = vector_of(k); row < matrix_.height; row += kWidth) {
        N entries = read(probe + row);
        entries.add_product(read(column(k) + row), -solved);
        write(row > k ? entries : N::choose(depths(row, k) == 0, solved, entries), probe + row);
      }
    }
  }

  OARLOCK_INLINE void substitute_up(int k, Real* planes) const {
    const V reciprocal = 1 / splat(column(k)[k]);
    const int top = vector_of(k);
    const V depth = depths(top, k);
    for (Real* probe = planes; probe < planes + factors::kProbes * next_; probe += next_) {
      const N own = read(probe + top);
      N sum = N::choose(depth == 0, own, N{});
      for (int row = matrix_.height - kWidth; row > top; row -= kWidth) {
        sum.add_product(-read(column(k) + row).conjugate(), read(probe + row));
      }
      sum.add_product(N::choose(depth > 0, -read(column(k) + top).conjugate(), N{}), own);
      for (V& part : sum.part) {
        part = sum_across(part);
      }
      write(N::choose(depth == 0, sum * reciprocal, own), probe + top);
    }
  }
};

OARLOCK_END_TARGET
