// Arithmetic on vectors that is the same for every instruction set.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <numbers>

#include "backends/cpu/simd.h"

OARLOCK_BEGIN_TARGET

/// Cuts two vectors into blocks of kBlock lanes, and alternates their even blocks, or odd ones.
template <int kBlock, bool kOdd>
struct Alternate {
  static constexpr uint32_t from(uint32_t lane, uint32_t lanes) {
    return ((lane & kBlock) != 0 ? lanes + lane - kBlock : lane) + (kOdd ? kBlock : 0);
  }
};

/// Swaps neighbouring blocks of kBlock lanes.
template <int kBlock>
struct Swap {
  static constexpr uint32_t from(uint32_t lane, uint32_t /*lanes*/) { return lane ^ kBlock; }
};

/// Transposes a square of kLanes vectors.
template <class V, int kBlock = 1>
OARLOCK_INLINE void transpose(V* rows) {
  if constexpr (kBlock < kLanes<Lane<V>>) {
    OARLOCK_UNROLL
    for (int row = 0; row < kLanes<Lane<V>>; ++row) {
      if ((row & kBlock) != 0) continue;
      const V even = shuffle<Alternate<kBlock, false>>(rows[row], rows[row + kBlock]);
      rows[row + kBlock] = shuffle<Alternate<kBlock, true>>(rows[row], rows[row + kBlock]);
      rows[row] = even;
    }
    transpose<V, 2 * kBlock>(rows);
  }
}

/// Adds up the vector's blocks of kBlock lanes, and gives the result in each.
template <int kBlock = 1, class V>
OARLOCK_INLINE V sum_across(V vector) {
  if constexpr (kBlock < kLanes<Lane<V>>) {
    return sum_across<2 * kBlock>(vector + shuffle<Swap<kBlock>>(vector, vector));
  } else {
    return vector;
  }
}

/// The largest lane, in every lane.
template <int kBlock = 1, class V>
OARLOCK_INLINE V max_across(V vector) {
  if constexpr (kBlock < kLanes<Lane<V>>) {
    return max_across<2 * kBlock>(max(vector, shuffle<Swap<kBlock>>(vector, vector)));
  } else {
    return vector;
  }
}

template <int kBlock, class V>
OARLOCK_INLINE V add_neighbours(V a, V b) {
  return shuffle<Alternate<kBlock, false>>(a, b) + shuffle<Alternate<kBlock, true>>(a, b);
}

/// Writes the sum of each of four vectors. A sum's bits do not depend on its place among the four.
template <class T>
OARLOCK_INLINE void store_four_sums(T* to, const Vec<T>* vectors) {
  const Vec<T> first = add_neighbours<1>(vectors[0], vectors[1]);
  const Vec<T> second = add_neighbours<1>(vectors[2], vectors[3]);
  if constexpr (kLanes<T> == 2) {
    store(to, first);
    store(to + 2, second);
  } else {
    const Vec<T> sums = sum_across<4>(add_neighbours<2>(first, second));
    std::memcpy(to, &sums, 4 * sizeof(T));
  }
}

/// Lanes that are 0 where the vector is finite, and NaN elsewhere. They can be added up.
template <class V>
OARLOCK_INLINE V nan_unless_finite(V vector) {
  return vector * V{};
}

template <class V>
OARLOCK_INLINE bool any_nonzero(V probe) {
  return sum_across(probe)[0] != 0;
}

/// The coefficients, from the first power up, of a polynomial for 2^r - 1 on [-1/2, 1/2].
template <class T>
inline constexpr auto kExp2Series = [] {
  if constexpr (std::is_same_v<T, float>) {
    // A minimax fit, with a relative error of 1.1e-7.
    return std::array{0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151299F, 0.00132647273F};
  } else {
    // Taylor's series, cut off at 1.7e-16.
    std::array<double, 12> series{};
    double term = 1;
    for (size_t power = 1; power <= series.size(); ++power) {
      term *= std::numbers::ln2 / static_cast<double>(power);
      series[power - 1] = term;
    }
    return series;
  }
}();

/// e^x for x <= 0. It is exactly 1 at 0, and 0 below the normal numbers, and it keeps NaN.
template <class V>
OARLOCK_INLINE V exp_nonpositive(V x) {
  using T = Lane<V>;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves that as a biased exponent in the lowest bits.
  constexpr T kRounder = T{1.5} * static_cast<T>(uint64_t{1} << kFractionBits) + kBias;
  constexpr T kLog2e = std::numbers::log2e_v<T>;

  x = max(splat(-kBias / kLog2e), x);
  const V rounded = multiply_add(x, splat(kLog2e), splat(kRounder));
  const V rest = multiply_add(x, splat(kLog2e), kRounder - rounded);
  V series = splat(kExp2Series<T>.back());
  OARLOCK_UNROLL
  for (int power = static_cast<int>(kExp2Series<T>.size()) - 2; power >= 0; --power) {
    series = multiply_add(series, rest, splat(kExp2Series<T>[power]));
  }
  const auto power_of_two =
      reinterpret_cast<V>(reinterpret_cast<WordsOf<V>>(rounded) << kFractionBits);
  return multiply_add(series, rest, splat(T{1})) * power_of_two;
}

OARLOCK_END_TARGET
