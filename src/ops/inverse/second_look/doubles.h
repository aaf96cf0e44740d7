// A double's bits and exponent, without the standard library's templates, which a GPU lacks.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/inverse/second_look/team.h"

namespace oarlock::second_look {

inline constexpr int kFractionBits = 52;
inline constexpr int kExponentBias = 1023;
inline constexpr double kLargest = 0x1.fffffffffffffp1023;
/// The exponent of zero, which stays below any other when a few of those are added to it.
inline constexpr int kNoExponent = -(1 << 20);

template <class T>
OARLOCK_PORTABLE T smaller(T one, T other) {
  return other < one ? other : one;
}

template <class T>
OARLOCK_PORTABLE T larger(T one, T other) {
  return one < other ? other : one;
}

template <class To, class From>
OARLOCK_PORTABLE To with_bits_of(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

OARLOCK_PORTABLE double not_a_number() {
  return with_bits_of<double>(uint64_t{0x7ff8} << 48);
}

/// The biased exponent that is stored. A subnormal has the last bit of the least normal, 1.
OARLOCK_PORTABLE int binade_of(double value) {
  return larger(static_cast<int>(with_bits_of<uint64_t>(value) >> kFractionBits & 0x7ff), 1);
}

/// For a finite value, the e for which it is from 2^e up to 2^(e + 1).
OARLOCK_PORTABLE int exponent_of(double value) {
  if (binade_of(value) > 1) return binade_of(value) - kExponentBias;
  return value == 0 ? kNoExponent : binade_of(value * 0x1p64) - kExponentBias - 64;
}

/// value * 2^exponent, rounded once.
OARLOCK_PORTABLE double shifted(double value, int64_t exponent) {
  constexpr int64_t kBeyondAll = 4096;
  if (exponent > -kExponentBias && exponent <= kExponentBias) {
    return value * with_bits_of<double>((exponent + kExponentBias) << kFractionBits);
  }
  return ldexp(value, static_cast<int>(larger(-kBeyondAll, smaller(exponent, +kBeyondAll))));
}

}  // namespace oarlock::second_look
