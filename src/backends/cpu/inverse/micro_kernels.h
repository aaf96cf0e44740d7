// All that the inverse's drivers ask of an instruction set. Here a complex number is two reals.
#pragma once

#include <cstdint>

#include "backends/cpu/linear/micro_kernels.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::cpu {

/// The sums of the squares of a matrix and of its inverse bound their 1-norms to within √n, and are
/// cheaper. Within these limits, the 1-norms would surely say that the inverse is to be trusted.
template <class Real>
struct SquaresBound {
  explicit SquaresBound(int n)
      : most_product(squared(second_look::most_trusted_condition<Real>(n) / static_cast<Real>(n)) /
                     kRoom),
        most_growth(static_cast<Real>(n) / kRoom) {}

  static Real squared(Real value) { return value * value; }

  /// For rounding, and for squares that were counted twice.
  static constexpr Real kRoom = 2.5;

  /// Of the two sums.
  Real most_product;
  /// Of the largest pivot's square over the matrix's sum.
  Real most_growth;
};

/// Dense matrices, in whole groups that fill a vector's lanes.
template <class Real>
struct LaneJob {
  int n;
  int64_t groups;
  const Real* from = nullptr;
  Real* to = nullptr;
  /// Aligned room, in each lane, for 3 n (m + 1) numbers and n reals. m is n, or else `columns`.
  Real* scratch;
  /// For each matrix, unless it is null. It is 0 where the inverse is not to be trusted.
  Real* rconds = nullptr;
  /// A second operand: a gradient, the right factor of a product, or the right-hand sides.
  const Real* other = nullptr;
  /// A product's depth, or the number of right-hand sides.
  int columns = 0;
};

/// Elimination goes this many columns at a time.
inline constexpr int kColumnsPerStep = 4;

/// One matrix, column by column. The inverse swaps no rows: they stay where they are, and are put
/// in order on the way out.
template <class Real>
struct ColumnMatrix {
  int n;
  /// n with padding, which is rows of zeros up to a whole vector and a whole step.
  int height;
  /// From one *plane* to the next. A real column is one plane, and a complex one two.
  int64_t stride;
  /// Columns of zeros pad these to a multiple of kColumnsPerStep.
  Real* planes;
  /// For each row: the largest finite number until it has been a pivot, and from step k on, -1 - k.
  Real* stamps;
  /// For each step, the row of its pivot.
  int32_t* pivots;
  /// The size of the largest so far.
  Real* largest_pivot;
  /// The next matrix of a dense batch, or null. A factorization fetches it on the way.
  const Real* ahead = nullptr;
};

/// A matrix modulo a prime, row by row.
struct Residues {
  [[nodiscard]] double* row(int64_t number) const { return entries + number * stride; }

  second_look::Field field;
  int n;
  /// n with padding, which is zeros up to a whole cache line.
  int width;
  int64_t stride;
  double* entries;
};

/// Elimination of residues goes this many columns at a time.
inline constexpr int kResiduePanel = 32;

struct ResidueKernels {
  /// Sets a row from its padded parts. `imaginary` may be null, and `unit` is the residue of i.
  void (*load)(const Residues&, const second_look::Survey&, int row, const double* real,
               const double* imaginary, double unit);
  /// Makes residues of the sums in a row, from column `first` on.
  void (*reduce)(const Residues&, int row, int first);

  // These two return the step, from 1, that met a zero pivot, or else 0.

  /// Takes a panel's steps on its own columns, and writes each row's multipliers.
  int (*eliminate_panel)(const Residues&, int first, double* factors);
  /// Takes all the steps from `first` on. The entries must be reduced.
  int (*eliminate_rest)(const Residues&, int first);
};

template <class Real>
struct InverseKernels {
  int lanes;
  /// The largest orders that go a matrix to a lane.
  int most_in_lanes;
  int most_in_lanes_backward;
  /// The largest order that does without the linear layer's products.
  int most_in_columns;

  /// Returns whether every inverse is to be trusted. Without rconds it goes by a quick bound, and
  /// may say no where they would not.
  bool (*invert_lanes)(const LaneJob<Real>&);
  void (*differentiate_lanes)(const LaneJob<Real>&);
  void (*multiply_groups)(const LaneJob<Real>&, bool negate);

  /// Fills one vector of each column, starting at row `first`, from `lanes` rows. Returns the sum
  /// of their squares, in which a few may count twice.
  Real (*load_rows)(const ColumnMatrix<Real>&, int first, const Real* const* rows);
  /// The reverse, where column c is taken from column order[c].
  Real (*store_rows)(const ColumnMatrix<Real>&, int first, const int32_t* order, Real* const* rows);
  /// Takes the steps from `first` up to `end`, on those columns alone. Both are multiples of
  /// kColumnsPerStep. Returns whether every pivot was a normal number.
  bool (*eliminate)(const ColumnMatrix<Real>&, int first, int end);
  /// NaN if an entry is.
  Real (*one_norm)(const ColumnMatrix<Real>&);

  const MicroKernels* products;

  // For the second look at a matrix.

  ResidueKernels residues;
  const InverseKernels<double>& (*in_double)();
};

}  // namespace oarlock::cpu
