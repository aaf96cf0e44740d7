// The arithmetic on scores, for both paths.
#pragma once

#include <cfloat>

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

OARLOCK_DEVICE float exponential(float power) {
  return quick_exp2(power * 1.44269504F);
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

/// Turns a score into its weight, and the weight's gradient into the score's.
template <class Sum>
OARLOCK_DEVICE void differentiate(Sum& score, Sum& gradient, Summary<Sum> query) {
  // A rounded lse can fall below a score, but no weight is above 1.
  score = exponential(smaller(score - query.lse, Sum{0}));
  gradient = score * (gradient - query.mean);
}

template <class Sum>
OARLOCK_DEVICE void differentiate(Sum& score, Sum& gradient, Weighting<Sum> query) {
  score -= query.top;
  differentiate(score, gradient, Summary<Sum>{query.log_total, query.mean});
}

}  // namespace oarlock::gpu::attention
