// The arithmetic of the inverse, for real and complex numbers alike.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu::inversion {

using gpu::multiply_add;

/// A complex number that one instruction loads. A caller's may be aligned only as their parts are.
template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real re;
  Real im;
};

template <class T>
inline constexpr bool kIsComplex = !std::is_floating_point_v<T>;

template <class T>
using RealOf = std::conditional_t<sizeof(T) == (kIsComplex<T> ? 8 : 4), float, double>;

/// A real T has no use for `im`.
template <class T>
OARLOCK_ANYWHERE T from_parts(RealOf<T> re, [[maybe_unused]] RealOf<T> im) {
  if constexpr (kIsComplex<T>) {
    return {re, im};
  } else {
    return re;
  }
}

template <class T>
OARLOCK_DEVICE RealOf<T> real_part(T value) {
  if constexpr (kIsComplex<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
OARLOCK_DEVICE RealOf<T> imaginary_part([[maybe_unused]] T value) {
  if constexpr (kIsComplex<T>) {
    return value.im;
  } else {
    return 0;
  }
}

/// Clang takes a struct that is only ever copied whole out of registers.
template <class T>
OARLOCK_DEVICE T by_parts(T value) {
  return from_parts<T>(real_part(value), imaginary_part(value));
}

/// A choice between structs would be one between addresses, which takes arrays out of registers.
template <class T>
OARLOCK_DEVICE T choose(bool flag, T yes, T no) {
  return from_parts<T>(flag ? real_part(yes) : real_part(no),
                       flag ? imaginary_part(yes) : imaginary_part(no));
}

/// Part by part. With signs of 1 and -1, it conjugates or negates.
template <class T>
OARLOCK_DEVICE T with_signs(T value, T signs) {
  return from_parts<T>(real_part(value) * real_part(signs),
                       imaginary_part(value) * imaginary_part(signs));
}

template <class T>
OARLOCK_DEVICE T conjugate(T value) {
  return from_parts<T>(real_part(value), -imaginary_part(value));
}

template <class Real>
OARLOCK_DEVICE Pair<Real> operator-(Pair<Real> a) {
  return {-a.re, -a.im};
}

template <class Real>
OARLOCK_DEVICE Pair<Real> operator+(Pair<Real> a, Pair<Real> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class Real>
OARLOCK_DEVICE Pair<Real> multiply_add(Pair<Real> a, Pair<Real> b, Pair<Real> sum) {
  return {multiply_add(-a.im, b.im, multiply_add(a.re, b.re, sum.re)),
          multiply_add(a.im, b.re, multiply_add(a.re, b.im, sum.im))};
}

OARLOCK_DEVICE float absolute(float value) {
  return fabsf(value);
}
OARLOCK_DEVICE double absolute(double value) {
  return fabs(value);
}

/// What pivots are compared by, as in LAPACK.
template <class T>
OARLOCK_DEVICE RealOf<T> size_of(T value) {
  if constexpr (kIsComplex<T>) {
    return absolute(value.re) + absolute(value.im);
  } else {
    return absolute(value);
  }
}

/// The modulus, or NaN if a part is not finite. So a norm tells such entries from its own overflow.
template <class Real>
OARLOCK_DEVICE Real magnitude(Real value) {
  return multiply_add(value, Real{0}, absolute(value));
}

template <class Real>
OARLOCK_DEVICE Real magnitude(Pair<Real> value) {
  // Scaling keeps the squares in range.
  constexpr bool kIsFloat = std::is_same_v<Real, float>;
  constexpr auto kLarge = static_cast<Real>(kIsFloat ? 0x1p40 : 0x1p400);
  constexpr auto kUp = static_cast<Real>(kIsFloat ? 0x1p90 : 0x1p600);
  const Real size = size_of(value);
  const Real scale = size > kLarge ? 1 / kUp : size < 1 / kLarge ? kUp : 1;
  const Real unscale = size > kLarge ? kUp : size < 1 / kLarge ? 1 / kUp : 1;
  const Real re = value.re * scale;
  const Real im = value.im * scale;
  const Real square = magnitude(multiply_add(re, re, im * im));
  if constexpr (kIsFloat) {
    return sqrtf(square) * unscale;
  } else {
    return sqrt(square) * unscale;
  }
}

}  // namespace oarlock::gpu::inversion
