// One step of Gauss-Jordan elimination, in place, as every kernel takes it.
//
// Step k replaces column k with multipliers, and each other column c with
// c + multipliers * c[pivot row], where the pivot row's own entry counts as 0 in the first term.
// Several steps together have the same form, with a product for each.
//
// Rows never move. In the end, row r of the inverse is the pivot row of step r, and its column c is
// the column of the step at which row c was the pivot row.
#pragma once

#include <cstdint>

#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::inversion {

/// The step of a row that has not been the pivot row.
inline constexpr int kUnused = -1;

/// Below the bid of any entry.
inline constexpr int kNoBid = -1;

/// One word that orders entries by size, with NaN first, and is 0 only for zero. Of a double it
/// keeps 20 bits, which halves the shuffles.
template <class T>
OARLOCK_DEVICE int bid_of(T entry) {
  if constexpr (std::is_same_v<RealOf<T>, float>) {
    return bits_as<int>(size_of(entry)) & INT32_MAX;
  } else {
    const auto bits = bits_as<int64_t>(size_of(entry));
    return (static_cast<int>(bits >> 32) & INT32_MAX) | (static_cast<int>(bits) != 0 ? 1 : 0);
  }
}

/// The first lane with the highest bid in this lane's group, counted from the group's start.
/// `width` is a power of two.
OARLOCK_DEVICE int highest_bidder(int bid, int width) {
  const int most = reduce_lanes(bid, 1, width, [](int a, int b) { return larger(a, b); });
  const uint64_t winners = ballot(bid == most) >> (lane_index() & -width);
  return static_cast<int>(__popcll(~winners & (winners - 1)));
}

/// Divides a column by its pivot p, with one true division. A complex a / p is
/// a conj(s) / (p conj(s)), where s is p scaled to about 1.
template <class T>
class Pivot {
 public:
  using Real = RealOf<T>;

  explicit OARLOCK_DEVICE Pivot(T value)
      : size_(size_of(value)),
        scaled_(scale_to_one(value)),
        divisor_(along(value)),
        reciprocal_(1 / divisor_) {}

  /// Keeps the largest pivot's size, or infinity once a pivot or its reciprocal is not finite.
  /// Elimination goes on, so that a matrix's threads stay together.
  OARLOCK_DEVICE void note(Real& largest) const {
    largest = is_finite(divisor_ * reciprocal_) ? larger(largest, size_) : infinity<Real>();
  }

  [[nodiscard]] OARLOCK_DEVICE T reciprocal() const {
    return from_parts<T>(real_part(scaled_) * reciprocal_, -imaginary_part(scaled_) * reciprocal_);
  }

  /// -entry / p. The correction makes p / p exactly 1, so that equal rows cancel to zeros.
  [[nodiscard]] OARLOCK_DEVICE T multiplier(T entry) const {
    const Real dividend = along(entry);
    const Real guess = multiply_add(dividend, -reciprocal_, Real{0});
    const Real remainder = multiply_add(guess, divisor_, dividend);
    const Real across =
        real_part(entry) * imaginary_part(scaled_) - imaginary_part(entry) * real_part(scaled_);
    return from_parts<T>(multiply_add(remainder, -reciprocal_, guess), across * reciprocal_);
  }

 private:
  static OARLOCK_DEVICE T scale_to_one([[maybe_unused]] T value) {
    if constexpr (kIsComplex<T>) {
      using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
      // With its exponent's bits flipped, 2^e is 2^(1 - e).
      const Bits flipped = ~bits_as<Bits>(larger(std::fabs(value.re), std::fabs(value.im)));
      const auto power = bits_as<Real>(flipped & bits_as<Bits>(infinity<Real>()));
      return {value.re * power * Real{0.25}, value.im * power * Real{0.25}};
    } else {
      return 1;
    }
  }

  [[nodiscard]] OARLOCK_DEVICE Real along(T entry) const {
    if constexpr (kIsComplex<T>) {
      return multiply_add(entry.re, scaled_.re, entry.im * scaled_.im);
    } else {
      return entry;
    }
  }

  Real size_;
  T scaled_;
  Real divisor_;
  Real reciprocal_;
};

/// Takes a step on one row, whose first entry is in the step's column. The row turns left by one
/// place, so a loop over steps needs no unrolling to keep it in registers.
template <class T, int kWidth, class PivotRow>
OARLOCK_DEVICE void take_step(T (&row)[kWidth], bool is_pivot_row, const Pivot<T>& pivot,
                              PivotRow pivot_row) {
  const T multiplier = choose(is_pivot_row, pivot.reciprocal(), pivot.multiplier(row[0]));
  OARLOCK_UNROLL
  for (int column = 1; column < kWidth; ++column) {
    row[column - 1] =
        multiply_add(multiplier, pivot_row(column), choose(is_pivot_row, T{}, row[column]));
  }
  row[kWidth - 1] = multiplier;
}

}  // namespace oarlock::gpu::inversion
