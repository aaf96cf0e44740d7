// Products of matrices that are in cache, and too small to be worth packing.
#pragma once

#include <algorithm>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/tiles.h"

OARLOCK_BEGIN_TARGET

// 12 sums leave AVX2 four registers for operands.
inline constexpr int kSmallTileRows = 4;
inline constexpr int kSmallTileVectors = 3;

template <int kRows, class T, class Columns>
OARLOCK_INLINE void multiply_small_tile(const gather::Factor& a, int64_t first,
                                        const gather::Rows& b, const Columns& strip,
                                        const gather::Rows& out, gather::Write write) {
  constexpr int kVectors = Columns::kVectors;
  Vec<T> sums[kRows][kVectors] = {};
  const T* numbers = static_cast<const T*>(a.data) + first * a.row_step;
  for (int64_t step = 0; step < a.columns; ++step) {
    Vec<T> terms[kVectors];
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      terms[vector] = strip.read(b.at<const T>(step), vector);
    }
    OARLOCK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec<T> number = splat(numbers[row * a.row_step + step * a.column_step]);
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = multiply_add(number, terms[vector], sums[row][vector]);
      }
    }
  }
  OARLOCK_UNROLL
  for (int row = 0; row < kRows; ++row) {
    T* to = out.at<T>(first + row);
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec<T> sum = sums[row][vector];
      strip.write(to, vector, write == gather::Write::kAdd ? strip.read(to, vector) + sum : sum);
    }
  }
}

template <class T, class Columns>
OARLOCK_NOINLINE void multiply_small_strip(const gather::Factor a, const gather::Rows b,
                                           const Columns strip, const gather::Rows out,
                                           gather::Write write) {
  int64_t row = 0;
  for (; row + kSmallTileRows <= a.rows; row += kSmallTileRows) {
    multiply_small_tile<kSmallTileRows, T>(a, row, b, strip, out, write);
  }
  for (; row < a.rows; ++row) {
    multiply_small_tile<1, T>(a, row, b, strip, out, write);
  }
}

template <class T>
void multiply_small(const gather::Factor& a, const gather::Rows& b, const gather::Rows& out,
                    gather::Write write) {
  for_each_strip<T, kSmallTileVectors>(static_cast<int>(out.width), [&](auto strip) {
    multiply_small_strip<T>(a, b, strip, out, write);
  });
}

OARLOCK_END_TARGET
