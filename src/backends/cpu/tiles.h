// Cutting a loop into pieces whose sizes the compiler knows.
#pragma once

#include <type_traits>

#include "backends/cpu/simd_half.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <int kMost, class Tile>
OARLOCK_INLINE void run_last_tile(int first, int count, const Tile& tile) {
  if constexpr (kMost > 0) {
    if (count == kMost) return tile(first, Constant<kMost>());
    run_last_tile<kMost - 1>(first, count, tile);
  }
}

/// Covers `count` items with calls of tile(first, Constant<n>): n is kSize, or less at the end.
template <int kSize, class Tile>
OARLOCK_INLINE void for_each_tile(int count, const Tile& tile) {
  int first = 0;
  for (; first + kSize <= count; first += kSize) {
    tile(first, Constant<kSize>());
  }
  run_last_tile<kSize - 1>(first, count - first, tile);
}

/// Some columns of a row: kCount vectors, the last of which may stop short.
template <class T, int kCount, bool kShort>
struct Strip {
  static constexpr int kVectors = kCount;

  int first;
  int last_lanes;

  /// For rows that are padded to whole vectors.
  [[nodiscard]] OARLOCK_INLINE int column(int vector) const { return first + vector * kLanes<T>; }

  /// For rows that are not.
  template <class Storage>
  OARLOCK_INLINE Vec<T> read(const Storage* row, int vector) const {
    if (kShort && vector == kCount - 1) return load_first(row + column(vector), last_lanes);
    return load(row + column(vector));
  }
  OARLOCK_INLINE void write(T* row, int vector, Vec<T> value) const {
    if (kShort && vector == kCount - 1) return store_first(row + column(vector), value, last_lanes);
    store(row + column(vector), value);
  }
};

/// Covers `width` columns with calls of visit(Strip), each of at most kMost vectors.
template <class T, int kMost, class Visit>
OARLOCK_INLINE void for_each_strip(int width, const Visit& visit) {
  const int vectors = (width + kLanes<T> - 1) / kLanes<T>;
  for_each_tile<kMost>(vectors, [&](int first, auto count) {
    const int last_lanes = width - (first + count - 1) * kLanes<T>;
    if (last_lanes < kLanes<T>) {
      visit(Strip<T, count, true>{first * kLanes<T>, last_lanes});
    } else {
      visit(Strip<T, count, false>{first * kLanes<T>, kLanes<T>});
    }
  });
}

/// Loads a square of kLanes vectors that are `stride` apart, and transposes it.
template <class Storage, class V>
OARLOCK_INLINE void load_transposed(const Storage* from, int64_t stride, V* square) {
  OARLOCK_UNROLL
  for (int i = 0; i < kLanes<Lane<V>>; ++i) {
    square[i] = load(from + i * stride);
  }
  transpose(square);
}

template <class Storage, class T>
OARLOCK_INLINE void copy_transposed(const Storage* from, int64_t from_stride, T* to,
                                    int64_t to_stride) {
  Vec<T> square[kLanes<T>];
  load_transposed(from, from_stride, square);
  OARLOCK_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    store(to + i * to_stride, square[i]);
  }
}

OARLOCK_END_TARGET
