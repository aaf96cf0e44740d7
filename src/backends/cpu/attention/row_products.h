// The products of the row path, with the lanes along the columns of q, k and v.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/panel_products.h"
#include "backends/cpu/attention/rows.h"
#include "backends/cpu/simd_math.h"
#include "backends/cpu/tiles.h"

OARLOCK_BEGIN_TARGET

/// Room for a value per pair of a batch, and for whole vectors to run past the last.
inline constexpr int kPairValues = PairBatch::kCapacity + 16;

// Enough sums to hide the latency of multiply-adds.
inline constexpr int kRowStripVectors = 8;

// How many pairs ahead a row is asked for.
inline constexpr int kPrefetchPairs = 16;

template <class T>
OARLOCK_INLINE void prefetch_row(const T* row, int width) {
  constexpr int kPerLine = kCacheLineBytes / sizeof(T);
  for (int column = 0; column < width; column += kPerLine) {
    __builtin_prefetch(row + column);
  }
  __builtin_prefetch(row + width - 1);
}

/// dots[pair] = rows[pair] · own[the pair's row].
template <class T>
OARLOCK_NOINLINE void dot_pairs(const PairBatch& batch, const T* const* rows,
                                const PaddedRows<T>& own, int width, T* dots) {
  const int whole = width - width % kLanes<T>;
  for (const Segment segment : batch.segments()) {
    const T* query = own[segment.row];
    // Four at a time. What runs into the next segment is overwritten when its turn comes.
    for (int pair = segment.first; pair < segment.first + segment.count; pair += 4) {
      const T* four[4];
      Vec<T> sums[4] = {};
      OARLOCK_UNROLL
      for (int i = 0; i < 4; ++i) {
        four[i] = rows[pair + i];
        prefetch_row(rows[pair + i + kPrefetchPairs], width);
      }
      for (int column = 0; column < whole; column += kLanes<T>) {
        OARLOCK_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[i] = multiply_add(load(query + column), load(four[i] + column), sums[i]);
        }
      }
      if (whole < width) {
        OARLOCK_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[i] =
              multiply_add(load(query + whole), load_first(four[i] + whole, width - whole), sums[i]);
        }
      }
      store_four_sums(dots + pair, sums);
    }
  }
}

/// For each segment, own[row] = own[row] * keep[segment] + the sum of weights[pair] * rows[pair].
template <class T>
OARLOCK_NOINLINE void add_to_rows(const PairBatch& batch, const T* weights, const T* const* rows,
                                  const T* keep, const PaddedRows<T>& own, int width) {
  for_each_strip<T, kRowStripVectors>(width, [&]<class Strip>(Strip strip) {
    const T* factor = keep;
    for (const Segment segment : batch.segments()) {
      Vec<T> sums[Strip::kVectors] = {};
      for (int pair = segment.first; pair < segment.first + segment.count; ++pair) {
        prefetch_row(rows[pair + kPrefetchPairs] + strip.first, Strip::kVectors * kLanes<T>);
        const Vec<T> weight = splat(weights[pair]);
        OARLOCK_UNROLL
        for (int part = 0; part < Strip::kVectors; ++part) {
          sums[part] = multiply_add(weight, strip.read(rows[pair], part), sums[part]);
        }
      }
      const Vec<T> kept = splat(*factor++);
      T* row = own[segment.row];
      OARLOCK_UNROLL
      for (int part = 0; part < Strip::kVectors; ++part) {
        T* to = row + strip.column(part);
        store(to, multiply_add(load(to), kept, sums[part]));
      }
    }
  });
}

/// gradients[key] += weights[pair] * own[the pair's row], for the pairs whose keys are in `range`.
template <class T>
OARLOCK_NOINLINE void scatter_to_keys(const PairBatch& batch, const T* weights,
                                      const PaddedRows<T>& own, KeyRange range,
                                      KeyGradients<T> gradients) {
  for_each_strip<T, kRowStripVectors>(gradients.width, [&]<class Strip>(Strip strip) {
    const int last = batch.count - 1;
    for (const Segment segment : batch.segments()) {
      Vec<T> values[Strip::kVectors];
      OARLOCK_UNROLL
      for (int part = 0; part < Strip::kVectors; ++part) {
        values[part] = load(own[segment.row] + strip.column(part));
      }
      for (int pair = segment.first; pair < segment.first + segment.count; ++pair) {
        const int32_t ahead = batch.keys[std::min(pair + kPrefetchPairs, last)];
        if (range.holds(ahead)) {
          prefetch_row(gradients[ahead] + strip.first, Strip::kVectors * kLanes<T>);
        }
        if (!range.holds(batch.keys[pair])) continue;
        T* to = gradients[batch.keys[pair]];
        const Vec<T> weight = splat(weights[pair]);
        OARLOCK_UNROLL
        for (int part = 0; part < Strip::kVectors; ++part) {
          strip.write(to, part, multiply_add(weight, values[part], strip.read(to, part)));
        }
      }
    }
  });
}

OARLOCK_END_TARGET
