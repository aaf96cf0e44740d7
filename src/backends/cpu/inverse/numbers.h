// A vector of real or of complex numbers, with the arithmetic that elimination needs.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

/// A local object that holds these is not declared const. GCC would keep it in memory, and copy it
/// in halves, which the next load of a whole vector must wait for.
template <class R, int kCount>
struct Numbers {
  using Real = R;
  using V = Vec<Real>;
  static constexpr int kParts = kCount;

  V part[kParts];

  /// The parts are `stride` apart.
  static OARLOCK_INLINE Numbers read(const Real* from, int64_t stride = kLanes<Real>) {
    return of([&](int index) { return load(from + index * stride); });
  }
  static OARLOCK_INLINE Numbers broadcast(const Real* from, int64_t stride) {
    return of([&](int index) { return splat(from[index * stride]); });
  }
  OARLOCK_INLINE void write(Real* to, int64_t stride = kLanes<Real>) const {
    store(to, part[0]);
    if constexpr (kParts == 2) store(to + stride, part[1]);
  }

  template <class Mask>
  static OARLOCK_INLINE Numbers choose(Mask mask, const Numbers& a, const Numbers& b) {
    return of([&](int index) { return mask ? a.part[index] : b.part[index]; });
  }

  OARLOCK_INLINE Numbers operator-() const {
    return of([&](int index) { return -part[index]; });
  }
  [[nodiscard]] OARLOCK_INLINE Numbers conjugate() const {
    return of([&](int index) { return index == 0 ? part[index] : -part[index]; });
  }

  OARLOCK_INLINE Numbers operator*(const Numbers& b) const {
    if constexpr (kParts == 1) {
      return {{part[0] * b.part[0]}};
    } else {
      return {{multiply_add(-part[1], b.part[1], part[0] * b.part[0]),
               multiply_add(part[1], b.part[0], part[0] * b.part[1])}};
    }
  }

  OARLOCK_INLINE Numbers operator*(V factor) const {
    return of([&](int index) { return part[index] * factor; });
  }

  OARLOCK_INLINE void add_product(const Numbers& a, const Numbers& b) {
    part[0] = multiply_add(a.part[0], b.part[0], part[0]);
    if constexpr (kParts == 2) {
      part[0] = multiply_add(-a.part[1], b.part[1], part[0]);
      part[1] = multiply_add(a.part[1], b.part[0], multiply_add(a.part[0], b.part[1], part[1]));
    }
  }

  /// What pivots are compared by, as in LAPACK.
  [[nodiscard]] OARLOCK_INLINE V size() const {
    if constexpr (kParts == 1) {
      return absolute(part[0]);
    } else {
      return absolute(part[0]) + absolute(part[1]);
    }
  }

  [[nodiscard]] OARLOCK_INLINE V squared_modulus() const {
    V sum = part[0] * part[0];
    if constexpr (kParts == 2) sum = multiply_add(part[1], part[1], sum);
    return sum;
  }

  /// With no square that could overflow. A NaN in either part reaches `large` or `small`.
  [[nodiscard]] OARLOCK_INLINE V modulus() const {
    if constexpr (kParts == 1) {
      return size();
    } else {
      const V large = max(absolute(part[0]), absolute(part[1]));
      const V small = min(absolute(part[1]), absolute(part[0]));
      const V ratio = small == 0 ? V{} : small / large;
      return large * square_root(multiply_add(ratio, ratio, splat(Real{1})));
    }
  }

 private:
  template <class Part>
  static OARLOCK_INLINE Numbers of(const Part& get) {
    if constexpr (kParts == 1) {
      return {{get(0)}};
    } else {
      return {{get(0), get(1)}};
    }
  }
};

/// Dividing many numbers by a pivot p. A complex a / p is a conj(s) / (p conj(s)), where s is p
/// scaled to about 1 by a power of two.
template <class N>
class Pivot {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  explicit OARLOCK_INLINE Pivot(const N& pivot)
      : scaled_(scale_down(pivot)), reciprocal_(1 / along(pivot)) {}

  [[nodiscard]] OARLOCK_INLINE N reciprocal() const {
    N result = scaled_.conjugate();
    result.part[0] = reciprocal_;
    if constexpr (N::kParts == 2) {
      result.part[1] *= result.part[0];
      result.part[0] *= scaled_.part[0];
    }
    return result;
  }

  /// -a / pivot.
  [[nodiscard]] OARLOCK_INLINE N multiplier(N a) const {
    // Adding zero keeps a diagonal matrix's inverse free of minus zeros.
    const V real = multiply_add(along(a), -reciprocal_, V{});
    if constexpr (N::kParts == 2) {
      const V across = a.part[0] * scaled_.part[1] - a.part[1] * scaled_.part[0];
      a.part[1] = across * reciprocal_;
    }
    a.part[0] = real;
    return a;
  }

 private:
  static OARLOCK_INLINE N scale_down(N pivot) {
    if constexpr (N::kParts == 2) {
      const V infinity = splat(std::numeric_limits<Real>::infinity());
      const V large = max(absolute(pivot.part[0]), absolute(pivot.part[1]));
      // Flipping the exponent's bits turns 2^e into 2^(1 - e).
      const V factor = V(~WordsOf<V>(large) & WordsOf<V>(infinity));
      pivot.part[0] = pivot.part[0] * factor * Real{0.25};
      pivot.part[1] = pivot.part[1] * factor * Real{0.25};
    }
    return pivot;
  }

  [[nodiscard]] OARLOCK_INLINE V along(const N& a) const {
    if constexpr (N::kParts == 2) {
      return multiply_add(a.part[0], scaled_.part[0], a.part[1] * scaled_.part[1]);
    } else {
      return a.part[0];
    }
  }

  N scaled_;
  V reciprocal_;
};

OARLOCK_END_TARGET
