// A row or two of x times a weight whose columns are contiguous, as PyTorch's are.
//
// Dot products along the columns would round differently from a packed weight. Turning each square
// in registers gives the same bits, and keeps up with memory too.
#pragma once

#include <algorithm>

#include "backends/cpu/linear/micro_kernels.h"
#include "backends/cpu/linear/products.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

/// Takes kLanes columns over `lines` lines, which is at most kLanes too.
template <int kRows, class T, class Storage>
OARLOCK_INLINE void add_square(const T* x, int64_t x_stride, const Storage* w,
                               int64_t column_stride, int lines, Vec<T>* sums) {
  Vec<T> square[kLanes<T>];
  OARLOCK_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    const Storage* column = w + i * column_stride;
    square[i] = lines == kLanes<T> ? load(column) : load_first(column, lines);
  }
  transpose(square);
  OARLOCK_UNROLL
  for (int line = 0; line < kLanes<T>; ++line) {
    OARLOCK_UNROLL
    for (int row = 0; row < kRows && line < lines; ++row) {
      sums[row] = multiply_add(splat(x[row * x_stride + line]), square[line], sums[row]);
    }
  }
}

/// One panel, over one block.
template <class Storage, int kRows>
void multiply_transposed(const Tile& tile) {
  using T = SumOf<Storage>;
  constexpr int64_t kBytes = sizeof(T);
  constexpr int kVectors = kLineBytes / kVectorBytes;
  const auto* x = reinterpret_cast<const T*>(tile.x);
  const auto* w = reinterpret_cast<const Storage*>(tile.w);
  const int64_t x_stride = tile.x_stride / kBytes;
  const int64_t column_stride =
      tile.panel_stride / (kVectors * kLanes<T> * int64_t{sizeof(Storage)});
  Vec<T> sums[kVectors][kRows] = {};
  const auto add = [&](int64_t line, int lines) __attribute__((always_inline)) {
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      add_square<kRows>(x + line, x_stride, w + vector * kLanes<T> * column_stride + line,
                        column_stride, lines, sums[vector]);
    }
  };
  const auto rest = static_cast<int>(tile.lines % kLanes<T>);
  for (int64_t line = 0, end = tile.lines - rest; line < end; line += kLanes<T>) {
    add(line, kLanes<T>);
  }
  if (rest > 0) add(tile.lines - rest, rest);

  for (int row = 0; row < kRows; ++row) {
    for (int vector = 0; vector < kVectors; ++vector) {
      T* total = reinterpret_cast<T*>(tile.totals + row * tile.totals_stride) + vector * kLanes<T>;
      FloatArithmetic<T>::flush(&sums[vector][row], &total, tile.is_first, tile.is_last);
    }
  }
}

OARLOCK_END_TARGET
