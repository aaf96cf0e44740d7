// Turning one list of values for each lane into one vector for each place in the lists, and back.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

/// Calls visit(first) for whole vectors that cover `count` values. The last may overlap.
template <class Real, class Visit>
OARLOCK_INLINE void for_each_square(int count, const Visit& visit) {
  for (int first = 0; first < count; first += kLanes<Real>) {
    visit(std::min(first, std::max(count - kLanes<Real>, 0)));
  }
}

/// Adds up the squares of vectors, in two chains that run side by side.
template <class Real>
class SumOfSquares {
 public:
  OARLOCK_INLINE void add(int index, Vec<Real> vector) {
    sums_[index % kChains] = multiply_add(vector, vector, sums_[index % kChains]);
  }
  [[nodiscard]] OARLOCK_INLINE Vec<Real> total() const { return sums_[0] + sums_[1]; }

 private:
  static constexpr int kChains = 2;

  Vec<Real> sums_[kChains] = {};
};

/// Lane i of the vector at place(j) gets list(i)[j]. kShort says that a list is less than a vector.
/// The shuffles leave time to sum each list's squares, with those that overlap counted twice.
template <bool kShort, class Real, class List, class Place>
OARLOCK_INLINE Vec<Real> lists_to_lanes(int count, const List& list, const Place& place) {
  SumOfSquares<Real> squares;
  for_each_square<Real>(
      count, [&](int first) __attribute__((always_inline)) {
        Vec<Real> square[kLanes<Real>];
        OARLOCK_UNROLL
        for (int lane = 0; lane < kLanes<Real>; ++lane) {
          square[lane] = kShort ? load_first(list(lane), count) : load(list(lane) + first);
        }
        transpose(square);
        OARLOCK_UNROLL
        for (int index = 0; index < kLanes<Real>; ++index) {
          if (kShort && index >= count) continue;
          store(place(first + index), square[index]);
          squares.add(index, square[index]);
        }
      });
  return squares.total();
}

template <bool kShort, class Real, class List, class Place>
OARLOCK_INLINE Vec<Real> lanes_to_lists(int count, const List& list, const Place& place) {
  SumOfSquares<Real> squares;
  for_each_square<Real>(
      count, [&](int first) __attribute__((always_inline)) {
        Vec<Real> square[kLanes<Real>];
        OARLOCK_UNROLL
        for (int index = 0; index < kLanes<Real>; ++index) {
          square[index] = !kShort || index < count ? load(place(first + index)) : Vec<Real>{};
          if (!kShort || index < count) squares.add(index, square[index]);
        }
        transpose(square);
        OARLOCK_UNROLL
        for (int lane = 0; lane < kLanes<Real>; ++lane) {
          if constexpr (kShort) {
            store_first(list(lane), square[lane], count);
          } else {
            store(list(lane) + first, square[lane]);
          }
        }
      });
  return squares.total();
}

/// For dense matrices of `count` values each, and vectors that follow one another.
template <bool kShort, class Real>
OARLOCK_INLINE Vec<Real> load_group(const Real* from, int count, Real* to) {
  return lists_to_lanes<kShort, Real>(
      count, [=](int64_t lane) { return from + lane * count; },
      [=](int64_t index) { return to + index * kLanes<Real>; });
}

template <bool kShort, class Real>
OARLOCK_INLINE Vec<Real> store_group(const Real* from, int count, Real* to) {
  return lanes_to_lists<kShort, Real>(
      count, [=](int64_t lane) { return to + lane * count; },
      [=](int64_t index) { return from + index * kLanes<Real>; });
}

/// The same, for a count that the compiler does not know.
template <class Real>
OARLOCK_NOINLINE Vec<Real> load_any_group(const Real* from, int count, Real* to) {
  return count < kLanes<Real> ? load_group<true>(from, count, to)
                              : load_group<false>(from, count, to);
}

template <class Real>
OARLOCK_NOINLINE Vec<Real> store_any_group(const Real* from, int count, Real* to) {
  return count < kLanes<Real> ? store_group<true>(from, count, to)
                              : store_group<false>(from, count, to);
}

/// The even lanes of two vectors, or the odd ones.
template <bool kOdd>
struct Unzip {
  static constexpr uint32_t from(uint32_t lane, uint32_t) { return 2 * lane + (kOdd ? 1 : 0); }
};

/// The first halves of two vectors, or the second, lane about.
template <bool kSecond>
struct Zip {
  static constexpr uint32_t from(uint32_t lane, uint32_t lanes) {
    return lane / 2 + (kSecond ? lanes / 2 : 0) + lane % 2 * lanes;
  }
};

/// load_group or store_group, for a count that the compiler knows. Where several matrices make
/// exactly one vector, they need only a few shuffles.
template <int kCount, bool kLoads, class Real>
OARLOCK_INLINE Vec<Real> move_group(const Real* from, Real* to) {
  constexpr bool kShort = kCount < kLanes<Real>;
  if constexpr (kShort && kLanes<Real> % kCount == 0) {
    SumOfSquares<Real> squares;
    std::array<Vec<Real>, kCount> vectors;
    OARLOCK_UNROLL
    for (int index = 0; index < kCount; ++index) {
      vectors[index] = load(from + index * kLanes<Real>);
      if (!kLoads) squares.add(index, vectors[index]);
    }
    OARLOCK_UNROLL
    for (int round = 1; round < kCount; round *= 2) {
      const auto old = vectors;
      OARLOCK_UNROLL
      for (int low = 0; low < kCount / 2; ++low) {
        const int high = low + kCount / 2;
        const int even = 2 * low;
        if constexpr (kLoads) {
          vectors[low] = shuffle<Unzip<false>>(old[even], old[even + 1]);
          vectors[high] = shuffle<Unzip<true>>(old[even], old[even + 1]);
        } else {
          vectors[even] = shuffle<Zip<false>>(old[low], old[high]);
          vectors[even + 1] = shuffle<Zip<true>>(old[low], old[high]);
        }
      }
    }
    OARLOCK_UNROLL
    for (int index = 0; index < kCount; ++index) {
      store(to + index * kLanes<Real>, vectors[index]);
      if (kLoads) squares.add(index, vectors[index]);
    }
    return squares.total();
  } else if constexpr (kCount > 16) {
    return kLoads ? load_any_group(from, kCount, to) : store_any_group(from, kCount, to);
  } else {
    return kLoads ? load_group<kShort>(from, kCount, to) : store_group<kShort>(from, kCount, to);
  }
}

OARLOCK_END_TARGET
