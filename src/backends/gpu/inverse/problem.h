// A batch to invert, and the verdicts on its matrices.
#pragma once

#include <cstdint>

#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::inversion {

/// The 64 bits that both vendors' atomics take.
using AtomicWord = unsigned long long;

/// A singular matrix is reported as its index above this many bits of its step.
inline constexpr int kStepBits = 21;
inline constexpr AtomicWord kNoneSingular = ~AtomicWord{0};

/// The matrices are dense and row-major. `a` may be `y`, so each is read before it is written.
template <class T>
struct Problem {
  using Real = RealOf<T>;

  /// The norms are sums of magnitude(), so that of `a` is NaN only if an entry is not finite.
  OARLOCK_DEVICE void record(int64_t index, int failure, Real a_norm, Real y_norm) const {
    const bool is_singular = failure > 0 && a_norm >= 0;
    if (info != nullptr) {
      info[index] = is_singular ? failure : 0;
      rcond[index] = is_singular ? 0 : 1 / (a_norm * y_norm);
    } else if (is_singular) {
      atomicMin(first_singular, static_cast<AtomicWord>(index) << kStepBits | failure);
    }
  }

  const T* a;
  T* y;
  int64_t count;
  int n;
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
