// Weighted sums of the rows that entries name, and the same the other way round.
#pragma once

#include <algorithm>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/tiles.h"
#include "base/arithmetic.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

/// Enough sums to hide an addition's latency, and half of AVX2's registers.
inline constexpr int kSumsAtOnce = 8;

template <class Columns, class T>
OARLOCK_INLINE void prefetch_strip(const Columns& strip, const T* row) {
  constexpr int kVectorsPerLine = kCacheLineBytes / kVectorBytes;
  OARLOCK_UNROLL
  for (int vector = 0; vector < Columns::kVectors; vector += kVectorsPerLine) {
    prefetch_line<Cache::kFirst>(row + strip.column(vector));
  }
}

/// For some columns of kHeads heads. The arrays start at the first of those heads.
template <int kHeads, class Columns, class T>
OARLOCK_NOINLINE void add_up_tile(const gather::Stretch stretch, const Columns strip,
                                  const T* weights, const gather::Rows x, const gather::Rows out) {
  constexpr int kVectors = Columns::kVectors;
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    Vec<T> sums[kHeads][kVectors] = {};
    for (const int64_t end = stretch.starts[row + 1]; entry < end; ++entry, weights += out.heads) {
      const int64_t other = stretch.others[entry];
      const int64_t later = stretch.others[entry + gather::kAhead];
      OARLOCK_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        prefetch_strip(strip, x.at<const T>(later, head));
        const Vec<T> weight = splat(weights[head]);
        OARLOCK_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          const Vec<T> term = strip.read(x.at<const T>(other, head), vector);
          sums[head][vector] = multiply_add(weight, term, sums[head][vector]);
        }
      }
    }
    OARLOCK_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      T* to = out.at<T>(row, head);
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        strip.write(to, vector, sums[head][vector]);
      }
    }
  }
}

template <class T>
void add_up(const gather::Stretch& stretch, const void* given, const gather::Rows& x,
            const gather::Rows& out) {
  const auto* weights = static_cast<const T*>(given);
  // In parts, as the strips count columns in an int.
  constexpr int64_t kMostColumns = 1 << 20;
  for (int64_t first = 0; first < out.width; first += kMostColumns) {
    const auto from = [first](gather::Rows rows, int64_t head) {
      rows.data = rows.at(0, head) + first * sizeof(T);
      return rows;
    };
    const auto width = static_cast<int>(std::min(out.width - first, kMostColumns));
    for_each_strip<T, kSumsAtOnce>(width, [&]<class Columns>(Columns strip) {
      constexpr int kHeads = std::min(kSumsAtOnce / Columns::kVectors, 4);
      int64_t head = 0;
      for (; head + kHeads <= out.heads; head += kHeads) {
        add_up_tile<kHeads>(stretch, strip, weights + head, from(x, head), from(out, head));
      }
      for (; head < out.heads; ++head) {
        add_up_tile<1>(stretch, strip, weights + head, from(x, head), from(out, head));
      }
    });
  }
}

template <int kVectors, class T>
OARLOCK_NOINLINE void scatter_tile(const gather::Stretch stretch, int64_t first, int last_lanes,
                                   const T* weights, const gather::Rows x, const gather::Rows out) {
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    Vec<T> own[kVectors];
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const T* from = x.at<const T>(row) + first + vector * kLanes<T>;
      own[vector] = vector + 1 < kVectors ? load(from) : load_first(from, last_lanes);
    }
    for (const int64_t end = stretch.starts[row + 1]; entry < end; ++entry) {
      const Vec<T> weight = splat(weights[entry]);
      T* to = out.at<T>(stretch.others[entry]) + first;
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector, to += kLanes<T>) {
        store(to, multiply_add(weight, own[vector], load(to)));
      }
    }
  }
}

template <class T>
void scatter(const gather::Stretch& stretch, const void* given, const gather::Rows& x,
             const gather::Rows& out) {
  const auto* weights = static_cast<const T*>(given);
  constexpr int kColumns = kSumsAtOnce * kLanes<T>;
  for (int64_t first = 0; first < x.width; first += kColumns) {
    const auto width = static_cast<int>(std::min<int64_t>(x.width - first, kColumns));
    const int vectors = ceil_div(width, kLanes<T>);
    run_last_tile<kSumsAtOnce>(0, vectors, [&](int, auto count) {
      scatter_tile<count>(stretch, first, width - (count - 1) * kLanes<T>, weights, x, out);
    });
  }
}

OARLOCK_END_TARGET
