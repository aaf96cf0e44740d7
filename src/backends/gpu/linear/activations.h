// The activations and their derivatives, in float or double.
#pragma once

#include "backends/gpu/numbers.h"
#include "oarlock/linear.h"

namespace oarlock::gpu::linear {

/// Each smooth activation is z times a gate that rises from 0 to 1.
template <class Real>
struct Gate {
  Real value;
  Real slope;
};

template <class Real>
OARLOCK_DEVICE Gate<Real> gate_of(Activation activation, Real z) {
  constexpr auto kRootOfHalf = static_cast<Real>(0.70710678118654752);
  constexpr auto kRootOfTwoOverPi = static_cast<Real>(0.79788456080286536);
  constexpr auto kCubic = static_cast<Real>(0.044715);
  if (activation == Activation::kGelu) {
    return {std::erfc(-z * kRootOfHalf) / 2, std::exp(-z * z / 2) * (kRootOfTwoOverPi / 2)};
  }
  const bool is_silu = activation == Activation::kSilu;
  const Real u = is_silu ? z : 2 * kRootOfTwoOverPi * (z + kCubic * z * z * z);
  const Real du = is_silu ? 1 : 2 * kRootOfTwoOverPi * (1 + 3 * kCubic * z * z);
  const Real value = 1 / (1 + std::exp(-u));
  const Real spread = value / (1 + std::exp(u));
  return {value, spread == 0 ? 0 : spread * du};
}

template <class Real, int kCount>
OARLOCK_DEVICE void activate(Activation activation, Real (&values)[kCount]) {
  if (activation == Activation::kRelu) {
    OARLOCK_UNROLL
    for (Real& z : values) {
      z = z < 0 ? 0 : z;
    }
  } else if (activation != Activation::kNone) {
    OARLOCK_UNROLL
    for (Real& z : values) {
      z *= gate_of(activation, z).value;
    }
  }
}

/// grad * activation'(z), for any activation but none.
template <class Real>
OARLOCK_DEVICE Real through(Activation activation, Real z, Real grad) {
  if (activation == Activation::kRelu) return z <= 0 ? 0 : grad;
  const Gate<Real> gate = gate_of(activation, z);
  return grad * (gate.value + z * gate.slope);
}

}  // namespace oarlock::gpu::linear
