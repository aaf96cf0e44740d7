// The smooth activations. Each is z times a gate that rises from 0 to 1.
#pragma once

#include <array>
#include <numbers>
#include <type_traits>

#include "backends/cpu/simd_math.h"
#include "oarlock/linear.h"

OARLOCK_BEGIN_TARGET

template <class V>
struct Gate {
  V value;
  V slope;
};

/// A Chebyshev fit, from the highest power down, of (a + 4) exp(a²/2) Φ(-a) in (a - 4) / (a + 4).
/// For as long as Φ(-a) does not underflow, it is off by at most 1.1e-8, or 8.8e-17.
template <class T>
inline constexpr auto kNormalTailSeries = [] {
  if constexpr (std::is_same_v<T, float>) {
    return std::array{-0.000122983157F, 0.000194801851F, 0.00156931365F, -0.00352357406F,
                      -0.00752721291F,  0.0604064697F,   -0.186523006F,  0.38713668F,
                      -0.607896606F,    0.755285139F};
  } else {
    return std::array{2.1976330925973466e-09,  1.1778492581634052e-08,  7.2758193656794844e-09,
                      -7.5484087945307008e-08, -1.4350074067758307e-07, 2.6543591459659752e-07,
                      1.0109156422074605e-06,  -6.2774223416976535e-07, -5.9143800810347662e-06,
                      7.1661548191477471e-07,  3.5142728742335489e-05,  -1.9084176255120743e-06,
                      -0.00023109452349699203, 0.00013334436347723014,  0.0016308184055919227,
                      -0.0034796923744102549,  -0.00754018896310587,    0.060396574891375322,
                      -0.18652185795977361,    0.38713740074220448,     -0.60789664197189097,
                      0.75528513041575152};
  }
}();

template <class V>
OARLOCK_INLINE V magnitude(V x) {
  return max(-x, x);
}

/// The gates of several vectors, whose long chains of steps then overlap.
template <Activation kKind, class V, int kCount>
OARLOCK_INLINE void find_gates(const V (&z)[kCount], Gate<V> (&gates)[kCount]) {
  using T = Lane<V>;
  constexpr auto kRoot = static_cast<T>(std::numbers::inv_sqrtpi * std::numbers::sqrt2);
  constexpr auto kCubic = static_cast<T>(0.044715);
  V size[kCount];
  V decay[kCount];
  OARLOCK_UNROLL
  for (int i = 0; i < kCount; ++i) {
    // Every gate is flat long before this, and powers of it do not overflow.
    size[i] = min(splat(T{1000}), magnitude(z[i]));
    const V square = size[i] * size[i];
    decay[i] = -size[i];
    if (kKind == Activation::kGelu) decay[i] = square * T{-0.5};
    if (kKind == Activation::kGeluTanh) {
      decay[i] *= multiply_add(square, splat(2 * kRoot * kCubic), splat(2 * kRoot));
    }
  }
  exp_each(decay);

  if constexpr (kKind == Activation::kGelu) {
    V inverse[kCount];
    V series[kCount];
    OARLOCK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      inverse[i] = 1 / (size[i] + 4);
      size[i] = (size[i] - 4) * inverse[i];
      series[i] = V{};
    }
    for (const T coefficient : kNormalTailSeries<T>) {
      OARLOCK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        series[i] = multiply_add(series[i], size[i], splat(coefficient));
      }
    }
    OARLOCK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V tail = series[i] * inverse[i] * decay[i];
      gates[i] = {z[i] < 0 ? tail : 1 - tail, decay[i] * (kRoot / 2)};
    }
  } else {
    OARLOCK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V head = 1 / (1 + decay[i]);
      const V tail = decay[i] * head;
      gates[i] = {z[i] < 0 ? tail : head, head * tail};
      if (kKind == Activation::kGeluTanh) {
        gates[i].slope *=
            multiply_add(size[i] * size[i], splat(6 * kRoot * kCubic), splat(2 * kRoot));
      }
    }
  }
}

OARLOCK_END_TARGET
