// Complex numbers, and functions that take them and real numbers alike.
#pragma once

#include <type_traits>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu {

/// Laid out as std::complex, whose functions device code cannot call.
template <class Real, int kAlignment = alignof(Real)>
struct alignas(kAlignment) Complex {
  // By these, dtype_of knows it.
  [[nodiscard]] Real real() const { return re; }
  [[nodiscard]] Real imag() const { return im; }

  OARLOCK_DEVICE Complex operator-() const { return {-re, -im}; }
  OARLOCK_DEVICE Complex operator+(Complex y) const { return {re + y.re, im + y.im}; }
  OARLOCK_DEVICE Complex operator-(Complex y) const { return {re - y.re, im - y.im}; }
  OARLOCK_DEVICE Complex operator*(Complex y) const {
    return {re * y.re - im * y.im, im * y.re + re * y.im};
  }

  Real re;
  Real im;
};

template <class T>
inline constexpr bool kIsComplex = std::is_class_v<T> && !kIsHalf<T>;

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
OARLOCK_ANYWHERE auto real_part(T value) {
  if constexpr (kIsComplex<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
OARLOCK_ANYWHERE auto imaginary_part([[maybe_unused]] T value) {
  if constexpr (kIsComplex<T>) {
    return value.im;
  } else {
    return T{0};
  }
}

template <class Real, int kAlignment>
OARLOCK_DEVICE Complex<Real, kAlignment> multiply_add(Complex<Real, kAlignment> a,
                                                      Complex<Real, kAlignment> b,
                                                      Complex<Real, kAlignment> sum) {
  return {multiply_add(-a.im, b.im, multiply_add(a.re, b.re, sum.re)),
          multiply_add(a.im, b.re, multiply_add(a.re, b.im, sum.im))};
}

template <class T>
OARLOCK_DEVICE T conjugate(T value) {
  return from_parts<T>(real_part(value), -imaginary_part(value));
}

}  // namespace oarlock::gpu
