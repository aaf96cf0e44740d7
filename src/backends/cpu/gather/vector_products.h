// A sparse matrix times a vector (SpMV).
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd_math.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

/// Checking an index here is free, where a pass of its own would leave the weights' stream idle.
template <class Index>
OARLOCK_INLINE uint64_t checked(Index index, int64_t limit) {
  const auto place = static_cast<uint64_t>(int64_t{index});
  if (place >= static_cast<uint64_t>(limit)) [[unlikely]] {
    throw gather::OutOfRange{};
  }
  return place;
}

/// Each entry's weight times its element of x. Integer moves pick those out faster than a gather
/// instruction does.
template <class T, class Index>
OARLOCK_NOINLINE void write_terms(int64_t entries, const Index* indices, int64_t limit,
                                  const T* weights, const T* x, T* __restrict terms) {
  constexpr int kRound = kCacheLineBytes / sizeof(Index);
  constexpr int kEntriesAhead = 512;
  const auto pick = [=](int64_t entry) __attribute__((always_inline)) {
    std::memcpy(terms + entry, x + checked(indices[entry], limit), sizeof(T));
  };
  int64_t entry = 0;
  for (; entry + kRound <= entries; entry += kRound) {
    prefetch_line<Cache::kFirst>(indices + entry + kEntriesAhead);
    prefetch_line<Cache::kFirst>(weights + entry);
    OARLOCK_UNROLL
    for (int turn = 0; turn < kRound; ++turn) {
      pick(entry + turn);
    }
  }
  for (; entry < entries; ++entry) {
    pick(entry);
  }
  for (entry = 0; entry < entries; ++entry) {
    terms[entry] = terms[entry] * weights[entry];
  }
}

/// Lanes that add up to the sum of a row's terms. A short row takes no branch that depends on its
/// length, and reads on into the scratch after it.
template <class T>
OARLOCK_INLINE Vec<T> partial_sums(const T* terms, int64_t count) {
  constexpr int kRound = gather::kWidestVectorBytes / sizeof(T);
  using Words = WordsOf<Vec<T>>;
  static constexpr auto kOnesThenZeros = [] {
    std::array<Lane<Words>, size_t{2} * kRound> masks{};
    std::fill_n(masks.begin(), kRound, ~Lane<Words>{});
    return masks;
  }();
  Vec<T> sums[kRound / kLanes<T>] = {};
  for (; count > kRound; count -= kRound, terms += kRound) {
    OARLOCK_UNROLL
    for (int lane = 0; lane < kRound; lane += kLanes<T>) {
      sums[lane / kLanes<T>] += load(terms + lane);
    }
  }
  Vec<T> all{};
  OARLOCK_UNROLL
  for (int lane = 0; lane < kRound; lane += kLanes<T>) {
    Words mask;
    std::memcpy(&mask, &kOnesThenZeros[kRound - count + lane], sizeof(mask));
    const Vec<T> own = sums[lane / kLanes<T>] + Vec<T>(Words(load(terms + lane)) & mask);
    all = lane == 0 ? own : all + own;
  }
  return all;
}

template <class T>
OARLOCK_NOINLINE void add_up_terms(const gather::Stretch stretch, const T* terms, T* out) {
  const int64_t* const starts = stretch.starts;
  if constexpr (std::is_floating_point_v<T>) {
    const auto add_four = [=](int64_t first, int64_t last, T * to) __attribute__((always_inline)) {
      Vec<T> sums[4];
      OARLOCK_UNROLL
      for (int turn = 0; turn < 4; ++turn) {
        const int64_t row = std::min(first + turn, last);
        sums[turn] = partial_sums(terms + starts[row], starts[row + 1] - starts[row]);
      }
      store_four_sums(to, sums, T{1}, false);
    };
    int64_t row = 0;
    for (; row + 4 <= stretch.rows; row += 4) {
      add_four(row, row + 3, out + row);
    }
    if (row == stretch.rows) return;
    T four[4];
    add_four(row, stretch.rows - 1, four);
    std::copy_n(four, stretch.rows - row, out + row);
  } else {
    for (int64_t row = 0; row < stretch.rows; ++row) {
      T sum{};
      for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
        sum += terms[entry];
      }
      out[row] = sum;
    }
  }
}

template <class T, class Index>
OARLOCK_NOINLINE void scatter_numbers(const gather::Stretch stretch, const Index* indices,
                                      int64_t limit, const T* weights, const T* x, T* out) {
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    const T own = x[row];
    for (const int64_t end = stretch.starts[row + 1]; entry < end; ++entry) {
      out[checked(indices[entry], limit)] += weights[entry] * own;
    }
  }
}

template <class T>
void add_up_vector(const gather::Stretch& stretch, oarlock::Strip indices, int64_t limit,
                   const void* weights, const void* x, void* out, void* scratch) {
  auto* terms = static_cast<T*>(scratch);
  const auto run = [&]<class Index>(Index) {
    write_terms(stretch.entries, reinterpret_cast<const Index*>(indices.data), limit,
                static_cast<const T*>(weights), static_cast<const T*>(x), terms);
  };
  indices.dtype == kInt32 ? run(int32_t{}) : run(int64_t{});
  add_up_terms(stretch, terms, static_cast<T*>(out));
}

template <class T>
void scatter_vector(const gather::Stretch& stretch, oarlock::Strip indices, int64_t limit,
                    const void* weights, const void* x, void* out) {
  const auto run = [&]<class Index>(Index) {
    scatter_numbers(stretch, reinterpret_cast<const Index*>(indices.data), limit,
                    static_cast<const T*>(weights), static_cast<const T*>(x), static_cast<T*>(out));
  };
  indices.dtype == kInt32 ? run(int32_t{}) : run(int64_t{});
}

OARLOCK_END_TARGET
