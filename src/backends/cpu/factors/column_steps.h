// What LU and Cholesky's method share, for one matrix with vectors that run down its columns.
#pragma once

#include "backends/cpu/factors/micro_kernels.h"
#include "backends/cpu/inverse/numbers.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

template <class N>
class ColumnSteps {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  explicit ColumnSteps(const ColumnMatrix<Real>& matrix)
      : matrix_(matrix), next_(matrix.stride * N::kParts) {}

 protected:
  static constexpr int kWidth = kLanes<Real>;
  // The factors for this many columns take half of the registers.
  static constexpr int kTargets = kRegisters / 2 / kColumnsPerStep / N::kParts;
  using Factors = N[kColumnsPerStep][kTargets];

  [[nodiscard]] OARLOCK_INLINE Real* column(int number) const {
    return matrix_.planes + number * next_;
  }
  [[nodiscard]] OARLOCK_INLINE N read(const Real* from) const {
    return N::read(from, matrix_.stride);
  }
  [[nodiscard]] OARLOCK_INLINE N broadcast(const Real* from) const {
    return N::broadcast(from, matrix_.stride);
  }
  OARLOCK_INLINE void write(const N& entries, Real* to) const { entries.write(to, matrix_.stride); }

  /// A block's share of the next matrix.
  OARLOCK_INLINE void fetch_ahead(int block) const {
    const int row = matrix_.n * N::kParts;
    if (matrix_.ahead != nullptr)
      prefetch(matrix_.ahead + int64_t{block} * row, kColumnsPerStep * row);
  }

  /// The first row of the vector that holds this one.
  static OARLOCK_INLINE int vector_of(int row) { return row & -kWidth; }
  /// How far each row of a vector lies below row k.
  static OARLOCK_INLINE V depths(int vector, int k) {
    V lanes;
    OARLOCK_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      lanes[lane] = static_cast<Real>(lane);
    }
    return lanes + static_cast<Real>(vector - k);
  }

  /// Adds the columns of a block, times their factors, to whole vectors of kTargets columns.
  OARLOCK_INLINE void add_block(int block, const Factors& factors, Real* targets, int first_row,
                                int end_row) const {
    add_block(
        block, factors, targets, first_row, end_row,
        [](const N& source, int /*row*/, int /*step*/)
            __attribute__((always_inline)) { return source; });
  }

  /// The same, with each vector of the columns as masked(vector, row, step) gives it.
  template <class Masked>
  OARLOCK_INLINE void add_block(int block, const Factors& factors, Real* targets, int first_row,
                                int end_row, const Masked& masked) const {
    const Real* const sources = column(block);
    for (int row = first_row; row < end_row; row += kWidth) {
      N sums[kTargets];
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        sums[index] = read(targets + index * next_ + row);
      }
      OARLOCK_UNROLL
      for (int step = 0; step < kColumnsPerStep; ++step) {
        const N source = masked(read(sources + step * next_ + row), row, step);
        OARLOCK_UNROLL
        for (int index = 0; index < kTargets; ++index) {
          sums[index].add_product(source, factors[step][index]);
        }
      }
      OARLOCK_UNROLL
      for (int index = 0; index < kTargets; ++index) {
        write(sums[index], targets + index * next_ + row);
      }
    }
  }

  const ColumnMatrix<Real> matrix_;
  /// From a column to the next.
  const int64_t next_;
};

OARLOCK_END_TARGET
