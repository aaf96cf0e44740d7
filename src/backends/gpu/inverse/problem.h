// A batch to invert, and the verdicts on its matrices.
#pragma once

#include <cstdint>

#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/threads.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::gpu::inversion {

/// A singular matrix is reported as its index above this many bits of its step.
inline constexpr int kStepBits = 21;
inline constexpr AtomicWord kNoneSingular = ~AtomicWord{0};

/// The matrices are dense and row-major.
template <class T>
struct Problem {
  using Real = RealOf<T>;

  /// For a matrix that it doubts, the second look writes y and the verdict anew.
  OARLOCK_DEVICE void record(int64_t index, Real largest_pivot, Real a_norm, Real y_norm) const {
    doubts[index] = second_look::is_trusted(n, a_norm, y_norm, largest_pivot) ? 0 : 1;
    if (info == nullptr) return;
    info[index] = 0;
    rcond[index] = smaller<Real>(1 / (a_norm * y_norm), 1);
  }

  const T* a;
  T* y;
  int64_t count;
  int n;
  uint8_t* doubts;
  /// inverse_ex has these two, and inverse has the third.
  int32_t* info;
  Real* rcond;
  AtomicWord* first_singular;
};

/// The larger of two columns' sums, or NaN if either is.
template <class Real>
OARLOCK_DEVICE Real larger_sum(Real one, Real other) {
  return one >= 0 && !(other <= one) ? other : one;
}

template <class Real>
OARLOCK_DEVICE Real largest_sum_of_lanes(Real sum, int width) {
  return reduce_lanes(sum, 1, width, [](Real one, Real other) { return larger_sum(one, other); });
}

template <class T>
OARLOCK_DEVICE RealOf<T> column_sum(const T* top, int stride, int n) {
  RealOf<T> sum = 0;
  OARLOCK_ROLLED
  for (int row = 0; row < n; ++row, top += stride) {
    sum += magnitude(*top);
  }
  return sum;
}

/// A 1-norm that many warps find together. It starts as zeros.
template <class Real>
struct JointNorm {
  /// Each lane of the warp brings a column's sum, or 0.
  OARLOCK_DEVICE void absorb(Real sum) {
    const double most = largest_sum_of_lanes(sum, kWarp);
    // Such bits are in the order of their numbers, with NaN above all.
    if (lane_index() == 0) atomicMax(&bits, bits_as<AtomicWord>(most));
  }
  [[nodiscard]] OARLOCK_DEVICE Real value() const {
    return static_cast<Real>(bits_as<double>(bits));
  }

  AtomicWord bits;
};

}  // namespace oarlock::gpu::inversion
