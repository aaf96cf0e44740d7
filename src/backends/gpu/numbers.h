// The element types, in device code. Nothing is contracted, so a fused multiply-add is asked for by
// name, and results are the same on every chip.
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

/// Laid out as std::complex, whose functions device code cannot call.
template <class T>
struct Complex {
  [[nodiscard]] OARLOCK_ANYWHERE T real() const { return re; }
  [[nodiscard]] OARLOCK_ANYWHERE T imag() const { return im; }

  T re;
  T im;
};

/// What one instruction loads or stores. Check the address first: a view may start anywhere.
template <class T, int kBytes = 16>
struct alignas(kBytes) Pack {
  static constexpr int kCount = kBytes / sizeof(T);

  T items[kCount];
};

OARLOCK_ANYWHERE bool is_aligned(const void* address, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace oarlock::gpu
