// All that the inverse's drivers ask of an instruction set. Here a complex number is two reals.
#pragma once

#include <cstdint>

#include "backends/cpu/linear/micro_kernels.h"

namespace oarlock::cpu {

/// Dense matrices, in whole groups that fill a vector's lanes.
template <class Real>
struct LaneJob {
  int n;
  int64_t groups;
  const Real* from;
  Real* to;
  /// Aligned room, in each lane, for n * (n + 1) numbers and n reals. The gradient needs three
  /// times the numbers.
  Real* scratch;
  /// For each matrix, the step that met a zero pivot, or 0.
  Real* steps = nullptr;
  /// For each matrix, unless it is null.
  Real* rconds = nullptr;
  /// For the gradient, where `from` is y.
  const Real* grad = nullptr;
};

/// Elimination goes this many columns at a time.
inline constexpr int kColumnsPerStep = 4;

/// One matrix, column by column. No rows are swapped: they stay where they are, and are put in
/// order on the way out.
template <class Real>
struct ColumnMatrix {
  int n;
  /// n with padding, which is rows of zeros up to a whole vector.
  int height;
  /// From one *plane* to the next. A real column is one plane, and a complex one two.
  int64_t stride;
  /// Columns of zeros pad these to a multiple of kColumnsPerStep.
  Real* planes;
  /// For each row: the largest finite number until it has been a pivot, and from step k on, -1 - k.
  Real* stamps;
  /// For each step, the row of its pivot.
  int32_t* pivots;
};

template <class Real>
struct InverseKernels {
  int lanes;
  /// The largest orders that go a matrix to a lane.
  int most_in_lanes;
  int most_in_lanes_backward;
  /// The largest order that does without the linear layer's products.
  int most_in_columns;

  /// Returns whether any matrix met a zero pivot.
  bool (*invert_lanes)(const LaneJob<Real>&);
  void (*differentiate_lanes)(const LaneJob<Real>&);

  /// Fills one vector of each column, starting at row `first`, from `lanes` rows.
  void (*load_rows)(const ColumnMatrix<Real>&, int first, const Real* const* rows);
  /// The reverse, where column c is taken from column order[c].
  void (*store_rows)(const ColumnMatrix<Real>&, int first, const int32_t* order, Real* const* rows);
  /// Takes the steps from `first` up to `end`, on those columns alone. Both are multiples of
  /// kColumnsPerStep. Returns 0, or kBrokeDown, or the step, from 1, that met a zero pivot.
  int (*eliminate)(const ColumnMatrix<Real>&, int first, int end);
  Real (*one_norm)(const ColumnMatrix<Real>&);

  const MicroKernels* products;
};

}  // namespace oarlock::cpu
