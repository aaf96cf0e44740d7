// When a factorization stands, and when its matrix needs a second look.
//
// Rounding leaves the factors of a singular matrix within about ε of being singular. So a kernel
// also solves for a few random *probes*, whose solutions are then huge unless every one of them
// is nearly orthogonal to the null vector. That takes n² steps, where the inverse's rcond takes n³.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/matrix.h"

namespace oarlock::factors {

enum class Doubt : uint8_t {
  kNone,
  kSingularity,  ///< the results stand unless the matrix is exactly singular
  kArithmetic,   ///< it met a zero, a NaN, the ends of the type's range, or entries that grew
};

inline constexpr int kProbes = 3;

/// "Squares" are the sums of the squares of a matrix's entries, or of the probes' solutions.
template <class Real>
struct Trust {
  static constexpr bool kIsFloat = sizeof(Real) == 4;
  static constexpr double kEpsilon = kIsFloat ? 0x1p-23 : 0x1p-52;

  // Within these, no overflow or underflow matters.
  static constexpr auto kMostSquares = static_cast<Real>(kIsFloat ? 0x1p100 : 0x1p900);
  static constexpr Real kLeastSquares = 1 / kMostSquares;
  static constexpr auto kLeastPivot = static_cast<Real>(kIsFloat ? 0x1p-70 : 0x1p-500);

  /// Of a pivot over the root of the matrix's squares or, for Cholesky, over its diagonal entry.
  static constexpr auto kLeastShare = static_cast<Real>(32 * kEpsilon);

  // Cholesky's are for the matrix as it would be with a diagonal of ones.

  /// A determinant is under e times the least eigenvalue, so one above this needs no probes.
  static constexpr auto kLeastDeterminant = static_cast<Real>(1024 * kEpsilon);
  static constexpr auto kMostProbeSquares = static_cast<Real>(0x1p-14 / kEpsilon / kEpsilon);

  /// In a larger matrix, a smaller share of the rounding errors lies along the null vector.
  OARLOCK_PORTABLE explicit Trust(int n)
      : most_growth(static_cast<Real>(second_look::larger(n, 4))),
        most_product(static_cast<Real>(second_look::squared(
            second_look::larger(4, second_look::smaller(n, 512)) / (512 * kEpsilon)))) {}

  [[nodiscard]] OARLOCK_PORTABLE bool is_clean(Real squares, Real least_pivot, Real largest) const {
    return squares > kLeastSquares && squares < kMostSquares && least_pivot > kLeastPivot &&
           largest * largest < squares * most_growth;
  }

  /// Of the square of U's largest entry over the matrix's squares.
  Real most_growth;
  /// Of the matrix's squares and the probes'.
  Real most_product;
};

}  // namespace oarlock::factors
