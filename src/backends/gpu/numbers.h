// The element types, in device code. Nothing is contracted, so a fused multiply-add is asked for by
// name, and results are the same on every chip. For the rest, call <cmath>'s overloads, such as
// std::exp.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/vendor.h"

namespace oarlock::gpu {

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class T>
using SumOf = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
OARLOCK_DEVICE T widen(T value) {
  return value;
}

template <class T>
OARLOCK_DEVICE T narrow(SumOf<T> value) {
  if constexpr (kIsHalf<T>) {
    return bits_as<T>(static_cast<uint16_t>(narrow_pair(value, 0, T())));
  } else {
    return value;
  }
}

OARLOCK_DEVICE float multiply_add(float a, float b, float sum) {
  return fmaf(a, b, sum);
}
OARLOCK_DEVICE double multiply_add(double a, double b, double sum) {
  return fma(a, b, sum);
}

template <class T>
OARLOCK_ANYWHERE constexpr T smaller(T one, T other) {
  return other < one ? other : one;
}
template <class T>
OARLOCK_ANYWHERE constexpr T larger(T one, T other) {
  return one < other ? other : one;
}
template <class T>
OARLOCK_ANYWHERE constexpr T ceil_div(T count, std::type_identity_t<T> step) {
  return (count + step - 1) / step;
}

OARLOCK_DEVICE int at_most(int limit, int64_t count) {
  return static_cast<int>(smaller<int64_t>(count, limit));
}

template <class T>
OARLOCK_DEVICE T infinity() {
  return static_cast<T>(bits_as<float>(0x7f800000U));
}
template <class T>
OARLOCK_DEVICE T not_a_number() {
  return static_cast<T>(bits_as<float>(0x7fc00000U));
}
template <class T>
OARLOCK_DEVICE bool is_finite(T value) {
  return value > -infinity<T>() && value < infinity<T>();
}

}  // namespace oarlock::gpu
