// The matrix products of the panel path.
//
// A panel matrix has a line of kPanelRows values for each key, or for each column of q: one value
// for each row of the panel. A band uses the first kVectors vectors of each line.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/attention/plan.h"
#include "backends/cpu/attention/rows.h"
#include "backends/cpu/prefetch.h"
#include "backends/cpu/simd.h"
#include "backends/cpu/tiles.h"

OARLOCK_BEGIN_TARGET

template <class T>
inline constexpr int64_t kPanelRows = int64_t{kPanelVectors} * kLanes<T>;

// 6 x 2 sums leave AVX2 four registers for operands. With 32 registers the limit is the general
// ones instead, which hold a pointer for each key.
template <int kVectors>
inline constexpr int kTileLines = kRegisters >= 32 || kVectors == 1 ? 8 : 6;

/// dots[key][row] = rows[key] · columns[:][row].
template <int kVectors, class T>
OARLOCK_NOINLINE void dot_with_panel(const T* const* rows, int count, const T* columns, int width,
                                     T* dots, PrefetchQueue* upcoming) {
  for_each_tile<kTileLines<kVectors>>(count, [=]<int kLines>(int first, Constant<kLines>) {
    Vec<T> sums[kLines][kVectors] = {};
    const T* own[kLines];
    OARLOCK_UNROLL
    for (int line = 0; line < kLines; ++line) {
      own[line] = rows[first + line];
    }
    upcoming->issue();
    for (int64_t column = 0; column < width; ++column) {
      OARLOCK_UNROLL
      for (int line = 0; line < kLines; ++line) {
        const Vec<T> value = splat(own[line][column]);
        OARLOCK_UNROLL
        for (int part = 0; part < kVectors; ++part) {
          const Vec<T> panel = load(columns + column * kPanelRows<T> + part * kLanes<T>);
          sums[line][part] = multiply_add(value, panel, sums[line][part]);
        }
      }
    }
    OARLOCK_UNROLL
    for (int line = 0; line < kLines; ++line) {
      OARLOCK_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        store(dots + (first + line) * kPanelRows<T> + part * kLanes<T>, sums[line][part]);
      }
    }
  });
}

/// Stands in for a chunk's masks where every operand is finite, and a weight of zero is enough.
struct NoMasks {};

template <class Masks>
inline constexpr bool kMasked = !std::is_same_v<Masks, NoMasks>;

/// columns[:][row] = columns[:][row] * keep[row] + the sum over keys of weights[key][row] *
/// rows[key].
///
/// With `masks` it leaves out the pairs that do not exist, and is otherwise the same to the bit.
template <int kVectors, class T, class Masks>
OARLOCK_NOINLINE void add_to_panel(const T* weights, const T* const* rows, int count, Masks masks,
                                   const Vec<T>* keep, T* columns, int width,
                                   PrefetchQueue* upcoming) {
  for_each_tile<kMasked<Masks> ? 2 : kTileLines<kVectors>>(
      width, [=]<int kLines>(int first, Constant<kLines>) {
        upcoming->issue();
        Vec<T> sums[kLines][kVectors] = {};
        for (int64_t key = 0; key < count; ++key) {
          const T* own = rows[key] + first;
          OARLOCK_UNROLL
          for (int line = 0; line < kLines; ++line) {
            const Vec<T> value = splat(own[line]);
            OARLOCK_UNROLL
            for (int part = 0; part < kVectors; ++part) {
              Vec<T>& sum = sums[line][part];
              const Vec<T> added =
                  multiply_add(value, load(weights + key * kPanelRows<T> + part * kLanes<T>), sum);
              if constexpr (kMasked<Masks>) {
                sum = select(masks[key] >> (part * kLanes<T>), added, sum);
              } else {
                sum = added;
              }
            }
          }
        }
        OARLOCK_UNROLL
        for (int part = 0; part < kVectors; ++part) {
          const Vec<T> factor = keep[part];
          OARLOCK_UNROLL
          for (int line = 0; line < kLines; ++line) {
            T* to = columns + (first + line) * kPanelRows<T> + part * kLanes<T>;
            store(to, multiply_add(load(to), factor, sums[line][part]));
          }
        }
      });
}

/// gradients[key] += the sum over the band's rows of weights[key][row] * rows[row].
///
/// Here the lanes run along the columns, so that each key's row is updated in place.
template <class T, class Masks>
OARLOCK_NOINLINE void add_to_keys(const T* weights, int count, Masks masks, const T* rows,
                                  int row_count, int64_t row_stride, int width,
                                  T* const* gradients) {
  constexpr int kStripVectors = kMasked<Masks> ? 1 : kRegisters / 8;
  for_each_strip<T, kStripVectors>(width, [=]<class Strip>(Strip strip) {
    constexpr int kKeys = kMasked<Masks> ? 2 : Strip::kVectors == 1 ? 8 : 6;
    for_each_tile<kKeys>(count, [=]<int kLines>(int first, Constant<kLines>) {
      Vec<T> sums[kLines][Strip::kVectors] = {};
      const T* own = weights + first * kPanelRows<T>;
      OARLOCK_UNROLL
      for (int line = 0; line < kLines; ++line) {
        prefetch(gradients[first + line] + strip.first, Strip::kVectors * kLanes<T>);
      }
      for (int64_t row = 0; row < row_count; ++row) {
        OARLOCK_UNROLL
        for (int line = 0; line < kLines; ++line) {
          if constexpr (kMasked<Masks>) {
            if ((masks[first + line] >> row & 1) == 0) continue;
          }
          const Vec<T> weight = splat(own[line * kPanelRows<T> + row]);
          OARLOCK_UNROLL
          for (int part = 0; part < Strip::kVectors; ++part) {
            const Vec<T> values = load(rows + row * row_stride + strip.column(part));
            sums[line][part] = multiply_add(weight, values, sums[line][part]);
          }
        }
      }
      OARLOCK_UNROLL
      for (int line = 0; line < kLines; ++line) {
        T* to = gradients[first + line];
        OARLOCK_UNROLL
        for (int part = 0; part < Strip::kVectors; ++part) {
          strip.write(to, part, strip.read(to, part) + sums[line][part]);
        }
      }
    });
  });
}

OARLOCK_END_TARGET
