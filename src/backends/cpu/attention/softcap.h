// Turning a score s into cap * tanh(s / cap).
#pragma once

#include <algorithm>
#include <limits>

#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

template <class T>
class Softcap {
 public:
  explicit Softcap(double cap)
      : cap_(static_cast<T>(cap)),
        inverse_(static_cast<T>(std::min<double>(1 / cap, std::numeric_limits<T>::max()))) {}

  struct Capped {
    Vec<T> score;
    Vec<T> slope;
  };

  /// Both forms give a small correction to s or to the cap, so a large cap magnifies no error.
  [[nodiscard]] OARLOCK_INLINE Capped apply(Vec<T> score) const {
    const Vec<T> x = score * inverse_;
    const Vec<T> square = x * x;
    // Below 1, Lambert's continued fraction: x / (1 + x² / (3 + x² / (5 + ...))).
    Vec<T> whole = splat(T{2 * kLevels + 1});
    Vec<T> inner = splat(T{1});
    Vec<T> part{};
    OARLOCK_UNROLL
    for (int level = kLevels - 1; level >= 0; --level) {
      part = square * inner;
      inner = whole;
      whole = multiply_add(inner, splat(static_cast<T>(2 * level + 1)), part);
    }
    if (any_nonzero(square < 1 ? Vec<T>{} : splat(T{1}))) {
      // From there on, 1 - 2e / (1 + e), with e = exp(-2|x|).
      const Vec<T> decay = exp_nonpositive(2 * min(-x, x));
      part = square < 1 ? part : 2 * decay;
      whole = square < 1 ? whole : 1 + decay;
      score = square < 1 ? score : x < 0 ? splat(-cap_) : splat(cap_);
    }
    // Near the cap, 1 - tanh² would cancel, so the slope comes from the correction too.
    const Vec<T> gap = part / whole;
    const Vec<T> bend = multiply_add(-x, gap, x);
    return {multiply_add(-score, gap, score),
            square < 1 ? multiply_add(-bend, bend, splat(T{1})) : gap * (2 - gap)};
  }

 private:
  /// The fraction is then off by 7e-10, or 4e-17.
  static constexpr int kLevels = sizeof(T) == sizeof(float) ? 5 : 8;

  T cap_;
  T inverse_;
};

OARLOCK_END_TARGET
