// The products of the row path, with the lanes along the columns of q, k and v.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/rows.h"
#include "backends/cpu/prefetch.h"
#include "backends/cpu/simd_math.h"
#include "backends/cpu/tiles.h"

OARLOCK_BEGIN_TARGET

/// Room for a value per pair of a batch, and for whole vectors to run past the last.
inline constexpr int kPairValues = PairBatch::kCapacity + 16;

// Enough sums to hide the latency of multiply-adds.
inline constexpr int kRowStripVectors = 8;

/// Asks for the strip of a later pair's row. Each product does so for the rows that it reads: a CPU
/// drops prefetches that come in bursts. Some 4 KiB on its way hides the latency of memory.
template <class T, class Strip>
OARLOCK_INLINE void prefetch_ahead(const T* const* rows, int pair, Strip strip, bool is_far) {
  constexpr int kColumns = Strip::kVectors * kLanes<SumOf<T>>;
  constexpr int kAhead = std::min<int>(4096 / (kColumns * sizeof(T)), PairBatch::kLookahead);
  const T* later = rows[pair + kAhead] + strip.first;
  if (is_far) return prefetch<Cache::kSecond>(later, kColumns);
  prefetch(later, kColumns);
}

/// dots[pair] = factor * (rows[pair] · own[the pair's row]).
///
/// Short rows leave time to ask for `companions` too, which a later step will use.
template <class T, class Storage, class Companion>
OARLOCK_NOINLINE void dot_pairs(Segments segments, bool is_far, const Storage* const* rows,
                                const Companion* const* companions, const PaddedRows<T>& own,
                                int width, T factor, T* dots) {
  if (width == 0) {
    std::fill(dots + segments.front().first, dots + segments.back().end(), T{0});
  }
  for_each_strip<T, kRowStripVectors>(width, [=, &own]<class Strip>(Strip strip) {
    for (const Segment segment : segments) {
      Vec<T> query[Strip::kVectors];
      OARLOCK_UNROLL
      for (int part = 0; part < Strip::kVectors; ++part) {
        query[part] = load(own[segment.row] + strip.column(part));
      }
      // Four at a time. Segments start at multiples of four, so what runs over harms nothing.
      for (int pair = segment.first; pair < segment.end(); pair += 4) {
        Vec<T> sums[4];
        OARLOCK_UNROLL
        for (int i = 0; i < 4; ++i) {
          prefetch_ahead(rows, pair + i, strip, is_far);
          if (Strip::kVectors * kLanes<T> * sizeof(Companion) <= 128)
            prefetch_ahead(companions, pair + i, strip, is_far);
          sums[i] = query[0] * strip.read(rows[pair + i], 0);
          OARLOCK_UNROLL
          for (int part = 1; part < Strip::kVectors; ++part) {
            sums[i] = multiply_add(query[part], strip.read(rows[pair + i], part), sums[i]);
          }
        }
        store_four_sums(dots + pair, sums, factor, strip.first > 0);
      }
    }
  });
}

/// factor * (a · b) for two padded rows, rounded as dot_pairs would.
template <class T>
OARLOCK_INLINE T dot_rows(const T* a, const T* b, int width, T factor) {
  constexpr int kStripColumns = kRowStripVectors * kLanes<T>;
  T dot = 0;
  for (int first = 0; first < width; first += kStripColumns) {
    Vec<T> sum{};
    for (int column = first; column < std::min(first + kStripColumns, width); column += kLanes<T>) {
      sum = multiply_add(load(a + column), load(b + column), sum);
    }
    dot += sum_across(sum)[0] * factor;
  }
  return dot;
}

/// For each segment, own[row] = own[row] * keep[segment] + the sum of weights[pair] * rows[pair].
template <class T, class Storage>
OARLOCK_NOINLINE void add_to_rows(Segments segments, bool is_far, const T* weights,
                                  const Storage* const* rows, const T* keep,
                                  const PaddedRows<T>& own, int width, PrefetchQueue* upcoming) {
  for_each_strip<T, kRowStripVectors>(width, [=, &own]<class Strip>(Strip strip) {
    const T* factor = keep;
    for (const Segment segment : segments) {
      upcoming->issue();
      // Two sets of sums, for even pairs and odd, unless one set already hides the latency.
      constexpr int kSets = Strip::kVectors <= 4 ? 2 : 1;
      Vec<T> sums[kSets][Strip::kVectors] = {};
      const auto add = [&](int pair, int set) {
        prefetch_ahead(rows, pair, strip, is_far);
        const Vec<T> weight = splat(weights[pair]);
        OARLOCK_UNROLL
        for (int part = 0; part < Strip::kVectors; ++part) {
          sums[set][part] = multiply_add(weight, strip.read(rows[pair], part), sums[set][part]);
        }
      };
      int pair = segment.first;
      for (; pair + kSets <= segment.end(); pair += kSets) {
        add(pair, 0);
        if constexpr (kSets == 2) add(pair + 1, 1);
      }
      if (pair < segment.end()) add(pair, 0);

      const Vec<T> kept = splat(*factor++);
      T* row = own[segment.row];
      OARLOCK_UNROLL
      for (int part = 0; part < Strip::kVectors; ++part) {
        if constexpr (kSets == 2) sums[0][part] += sums[1][part];
        T* to = row + strip.column(part);
        store(to, multiply_add(load(to), kept, sums[0][part]));
      }
    }
  });
}

/// gradients[pair] += weights[pair] * own[the pair's row].
template <class T>
OARLOCK_NOINLINE void scatter_to_keys(Segments segments, bool is_far, const T* weights,
                                      const PaddedRows<T>& own, int width, T* const* gradients) {
  for_each_strip<T, kRowStripVectors>(width, [=, &own]<class Strip>(Strip strip) {
    for (const Segment segment : segments) {
      Vec<T> values[Strip::kVectors];
      OARLOCK_UNROLL
      for (int part = 0; part < Strip::kVectors; ++part) {
        values[part] = load(own[segment.row] + strip.column(part));
      }
      for (int pair = segment.first; pair < segment.end(); ++pair) {
        prefetch_ahead<T>(gradients, pair, strip, is_far);
        T* to = gradients[pair];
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
