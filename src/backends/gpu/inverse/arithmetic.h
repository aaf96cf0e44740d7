// The arithmetic of the inverse, for real and complex numbers alike.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/complex.h"
#include "backends/gpu/packs.h"

namespace oarlock::gpu::inversion {

/// A complex number that one instruction loads. A caller's may be aligned only as their parts are.
template <class Real>
using Pair = Complex<Real, 2 * sizeof(Real)>;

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

/// What pivots are compared by, as in LAPACK.
template <class T>
OARLOCK_DEVICE RealOf<T> size_of(T value) {
  if constexpr (kIsComplex<T>) {
    return std::fabs(value.re) + std::fabs(value.im);
  } else {
    return std::fabs(value);
  }
}

/// The modulus, or NaN if a part is not finite. So a norm tells such entries from its own overflow.
template <class Real>
OARLOCK_DEVICE Real magnitude(Real value) {
  return multiply_add(value, Real{0}, std::fabs(value));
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
  return std::sqrt(magnitude(multiply_add(re, re, im * im))) * unscale;
}

}  // namespace oarlock::gpu::inversion
