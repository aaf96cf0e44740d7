// The arithmetic on scores, for both paths.
#pragma once

#include <cfloat>

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

inline constexpr float kLog2E = 1.44269504F;

OARLOCK_DEVICE float exponential(float power) {
  return quick_exp2(power * kLog2E);
}
OARLOCK_DEVICE double exponential(double power) {
  return exp(power);
}

/// std::fmax passes over a NaN, which then shows in the weights.
template <class Sum>
OARLOCK_DEVICE Sum highest_of_lanes(Sum value, int first, int end) {
  return reduce_lanes(value, first, end, [](Sum one, Sum other) { return std::fmax(one, other); });
}

/// A row's softmax so far. Its weights are relative to the top score.
template <class Sum>
struct Softmax {
  /// Gives the factor for what was summed under the old top.
  OARLOCK_DEVICE Sum raise(Sum score) {
    const Sum raised = std::fmax(top, score);
    const Sum fade = exponential(top - raised);
    top = raised;
    total *= fade;
    return fade;
  }

  /// Gives the score's weight.
  OARLOCK_DEVICE Sum add(Sum score) {
    const Sum weight = exponential(score - top);
    total += weight;
    return weight;
  }

  /// The weight of a piece of the row.
  [[nodiscard]] OARLOCK_DEVICE Sum weight_of(Tally<Sum> piece) const {
    return piece.total * exponential(piece.top - top);
  }

  /// Takes in what every `step`th lane has seen, and gives the factor as `raise` does.
  OARLOCK_DEVICE Sum join_lanes(int step) {
    const Sum fade = raise(highest_of_lanes(top, step, kWarp));
    total = sum_lanes(total, step);
    return fade;
  }

  [[nodiscard]] OARLOCK_DEVICE Sum factor() const { return total == 0 ? 0 : 1 / total; }
  [[nodiscard]] OARLOCK_DEVICE Sum lse() const { return top + std::log(total); }

  /// Finite, so that a score of -inf has no weight.
  Sum top = static_cast<Sum>(sizeof(Sum) == sizeof(float) ? -FLT_MAX : -DBL_MAX);
  Sum total = 0;
};

/// The same in base two, from products that lack the `scale`, which is positive and includes
/// kLog2E. A weight then takes one instruction before its exponential.
///
/// The top stays until a score passes it by kSlack, so most chunks leave the sums as they are.
template <int kSlack>
struct BinarySoftmax {
  static constexpr float kTooLarge = 0x1p20F;

  OARLOCK_DEVICE float raise(float product, float scale) {
    // Even a score that overflows must show in the top. A bias may be a mask of -1e9, whose weights
    // vanish under this floor, where they could overflow under a top that was rounded down.
    const float score =
        product > -infinity<float>() ? std::fmax(product * scale, -kTooLarge) : -FLT_MAX;
    const float raised = score > top + kSlack ? score : top;
    const float fade = quick_exp2(top - raised);
    top = raised;
    total *= fade;
    return fade;
  }

  OARLOCK_DEVICE float add(float product, float scale) {
    const float weight = quick_exp2(multiply_add(product, scale, -top));
    total += weight;
    return weight;
  }

  /// The top is a rounded score, and `add` does not round. If those differ by much, every weight
  /// may overflow or vanish.
  [[nodiscard]] OARLOCK_DEVICE bool is_too_large() const {
    return top != -FLT_MAX && !(fabsf(top) < kTooLarge);
  }

  [[nodiscard]] OARLOCK_DEVICE float factor() const { return total == 0 ? 0 : 1 / total; }

  /// The total makes up for the rounding of a large top, which differs between a row's pieces.
  OARLOCK_DEVICE operator Softmax<float>() const {
    const float natural = top * 0.693147181F;
    const float rest = fabsf(top) < kTooLarge ? multiply_add(-natural, kLog2E, top) : 0;
    return {natural, total * quick_exp2(rest)};
  }

  float top = -FLT_MAX;
  float total = 0;
};

template <class Sum>
OARLOCK_DEVICE Summary<Sum> in_base_two(Summary<Sum> query) {
  return {query.lse * kLog2E, query.mean};
}

/// A rounded lse can fall below a score, but no weight is above 1.
template <class Sum>
OARLOCK_DEVICE Sum weight_of(Sum score, Summary<Sum> query) {
  return exponential(smaller(score - query.lse, Sum{0}));
}

/// From what BinarySoftmax takes.
OARLOCK_DEVICE float weight_in_base_two(float product, float scale, Summary<float> query) {
  return quick_exp2(multiply_add(product, scale, -query.lse));
}

/// Turns a score into its weight, and the weight's gradient into the score's.
template <class Sum>
OARLOCK_DEVICE void differentiate(Sum& score, Sum& gradient, Summary<Sum> query) {
  score = weight_of(score, query);
  gradient = score * (gradient - query.mean);
}

template <class Sum>
OARLOCK_DEVICE void differentiate(Sum& score, Sum& gradient, Weighting<Sum> query) {
  score -= query.top;
  differentiate(score, gradient, Summary<Sum>{query.log_total, query.mean});
}

}  // namespace oarlock::gpu::attention
