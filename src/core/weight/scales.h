// The integer modes' scales at the ends of double's range, for every back end.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portable.h"

namespace oarlock {

/// What becomes `level` in a line whose largest magnitude is `top`. That is `top`, unless the scale
/// would be subnormal. It has few bits then, so it is rounded up first, and the values follow it.
OARLOCK_PORTABLE double top_for_level(double top, int32_t level) {
  const double scale = top / level;
  if (scale >= 0x1p-1022) return top;
  return (scale * level < top ? scale + 0x1p-1074 : scale) * level;
}

/// value * scale, which the scale's own rounding must not carry past the largest double.
OARLOCK_PORTABLE double dequantized(double value, double scale) {
  const double product = value * scale;
  return fabs(product) > 0x1.fffffffffffffp1023 ? value * (scale * 0x1.fffffffffffffp-1) : product;
}

/// Three such factors and a sum can be multiplied out plainly, and give the bits of `rescaled`.
OARLOCK_PORTABLE bool is_moderate(double factor) {
  return !(fabs(factor) > 0x1p300 || (factor != 0 && fabs(factor) < 0x1p-300));
}

/// Whether alpha, which is finite as a Real, has all of a Real's precision too.
template <class Real>
OARLOCK_PORTABLE bool fits_in(double alpha) {
  return sizeof(Real) == sizeof(double) || alpha == 0 || fabs(alpha) >= 0x1p-126;
}

/// sum * ((alpha * row_scale) * column_scale) + bias, with the factors' exponents kept apart, so
/// that nothing overflows or underflows on the way.
OARLOCK_PORTABLE double rescaled(double sum, double alpha, double row_scale, double column_scale,
                                 double bias) {
  int exponents[3] = {};
  const double factor = frexp(alpha, &exponents[0]) * frexp(row_scale, &exponents[1]) *
                        frexp(column_scale, &exponents[2]);
  const int exponent = exponents[0] + exponents[1] + exponents[2];
  const double term = ldexp(sum * factor, exponent);
  if (fabs(term) <= 0x1.fffffffffffffp1023) return term + bias;
  // The bias may bring it back into range.
  return 2 * (ldexp(sum * factor, exponent - 1) + bias / 2);
}

}  // namespace oarlock
