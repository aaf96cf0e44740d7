// Clearing small matrices whose rcond is low only because of their units, as is that of a pose
// whose translation is in millimetres. They are too common to be left to the second look.
#pragma once

#include <limits>

#include "backends/cpu/inverse/numbers.h"

OARLOCK_BEGIN_TARGET

/// 1 in the lanes where y is proved to be a good inverse, and else 0. It needs room for 2 n
/// vectors.
///
/// With M = |y| |a|, each entry of I - y a must be a rounding error of M's. Then M v must be far
/// below v / ε for some positive v, which keeps the spectral radius of I - y a below 1, so that `a`
/// is regular. Neither test depends on how the rows and columns are scaled.
template <class N>
OARLOCK_NOINLINE typename N::V prove_lanes(const typename N::Real* a, const typename N::Real* y,
                                           int n, typename N::Real* room) {
  using V = typename N::V;
  using Real = typename N::Real;
  constexpr int64_t kWidth = kLanes<Real>;
  const auto at = [n](const Real* matrix, int row, int column) __attribute__((always_inline)) {
    return N::read(matrix + (row * n + column) * kWidth * N::kParts);
  };
  const auto times = [&](const Real* matrix, int row, const Real* vector)
      __attribute__((always_inline)) {
    V sum{};
    for (int k = 0; k < n; ++k) {
      sum = multiply_add(at(matrix, row, k).size(), load(vector + k * kWidth), sum);
    }
    return sum;
  };
  const Real rounding = static_cast<Real>(4 * n) * std::numeric_limits<Real>::epsilon();
  Real* const v = room;
  Real* const a_times_v = room + n * kWidth;
  V proved = splat(Real{1});
  for (int row = 0; row < n; ++row) {
    V row_sum{};
    for (int column = 0; column < n; ++column) {
      N residual{};
      residual.part[0] = splat(static_cast<Real>(row == column ? -1 : 0));
      V terms{};
      for (int k = 0; k < n; ++k) {
        residual.add_product(at(y, row, k), at(a, k, column));
        terms = multiply_add(at(y, row, k).size(), at(a, k, column).size(), terms);
      }
      proved = residual.size() <= terms * rounding ? proved : V{};
      row_sum += terms;
    }
    store(v + row * kWidth, row_sum);
  }
  for (int row = 0; row < n; ++row) {
    store(a_times_v + row * kWidth, times(a, row, v));
  }
  for (int row = 0; row < n; ++row) {
    proved = times(y, row, a_times_v) * (16 * rounding) < load(v + row * kWidth) ? proved : V{};
  }
  return proved;
}

/// Up to this 1-norm of both matrices, no underflow can spoil that proof.
template <class Real>
inline constexpr auto kMostProvedNorm = static_cast<Real>(sizeof(Real) == 4 ? 0x1p48 : 0x1p400);

OARLOCK_END_TARGET
