// The determinants of small matrices, one to a lane.
#pragma once

#include <limits>
#include <numbers>

#include "backends/cpu/factors/micro_kernels.h"
#include "backends/cpu/inverse/lane_moves.h"
#include "backends/cpu/inverse/lane_steps.h"

OARLOCK_BEGIN_TARGET

/// A product of pivots in each lane, as a number near 1 and a power of two.
template <class N>
class LaneDeterminant {
 public:
  using V = typename N::V;
  using Real = typename N::Real;

  OARLOCK_INLINE LaneDeterminant() { value_.part[0] = splat(Real{1}); }

  OARLOCK_INLINE void multiply(const N& pivot) {
    value_ = value_ * pivot;
    const Words bits = Words(value_.size()) & Words(splat(std::numeric_limits<Real>::infinity()));
    value_ = value_ * V(2 * Words(splat(Real{1})) - bits);
    exponents_ += (bits >> kFractionBits) - kBias;
  }

  /// Leaves the product in the group's place, for `finish`.
  OARLOCK_INLINE void put_aside(const factors::Determinants& to, int64_t group) const {
    value_.write(static_cast<Real*>(to.values) + group * kEntry<N>);
    store(static_cast<Real*>(to.scales) + group * kLanes<Real>, V(exponents_));
  }

  /// Its steps wait on one another, so it is quicker in a loop of its own, where groups overlap.
  static OARLOCK_INLINE void finish(const factors::Determinants& to, int64_t group) {
    Real* const values = static_cast<Real*>(to.values) + group * kEntry<N>;
    Real* const scales = static_cast<Real*>(to.scales) + group * kLanes<Real>;
    // An integer that is added to this number's bits adds to its value.
    const V carrier = splat(static_cast<Real>(uint64_t{3} << (kFractionBits - 1)));
    V scale = V(Words(carrier) + Words(load(scales))) - carrier;
    N value = N::read(values);
    if (to.form == factors::Form::kValue) {
      // In two factors, so that each is a normal number.
      constexpr auto kMost = static_cast<Real>(2 * kBias - 2);
      scale = max(min(scale, splat(kMost)), splat(-kMost));
      const V half = (scale * Real{0.5} + carrier) - carrier;
      value = value * V((Words(half + carrier) + kBias) << kFractionBits);
      value = value * V((Words(scale - half + carrier) + kBias) << kFractionBits);
    } else if (to.form == factors::Form::kLogarithm) {
      const V modulus = N::kParts == 1 ? value.size() : square_root(value.squared_modulus());
      for (V& part : value.part) {
        part /= modulus;
      }
      scale = multiply_add(scale, splat(std::numbers::ln2_v<Real>), log_normal(modulus));
    }
    Real parts[kEntry<N>];
    value.write(parts);
    move_group<N::kParts, /*kLoads=*/false>(parts, values);
    store(scales, scale);
  }

 private:
  using Words = WordsOf<V>;
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;

  N value_{};
  Words exponents_{};
};

OARLOCK_END_TARGET
