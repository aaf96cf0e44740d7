// A sparse matrix times a vector (SpMV). Each term takes three loads, which set the pace, so a
// gather instruction would gain nothing.
#pragma once

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

/// Keeps the compiler from vectorising the loop, with shuffles that cost more than they save.
template <class T>
OARLOCK_INLINE T in_register(T term) {
  if constexpr (std::is_floating_point_v<T>) return in_order(term);
  return term;
}

/// Checking an index here is free, where a pass of its own would leave the weights' stream idle.
template <class Index>
OARLOCK_INLINE uint64_t checked(Index index, int64_t limit) {
  const auto place = static_cast<uint64_t>(int64_t{index});
  if (place >= static_cast<uint64_t>(limit)) [[unlikely]] {
    throw gather::OutOfRange{};
  }
  return place;
}

template <class T, class Index>
OARLOCK_NOINLINE void add_up_numbers(const gather::Stretch stretch, const Index* indices,
                                     int64_t limit, const T* weights, const T* x, T* out) {
  // A shorter row is one loop, whose end is the only branch to mispredict.
  constexpr int kLongRow = 24;
  constexpr int kSums = 8;
  constexpr int kEntriesAhead = 512;
  const auto term = [=](int64_t entry) __attribute__((always_inline)) {
    return in_register(weights[entry] * x[checked(indices[entry], limit)]);
  };
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    const int64_t end = stretch.starts[row + 1];
    T sum{};
    if (end - entry >= kLongRow) {
      T sums[kSums] = {};
      for (; entry + kSums <= end; entry += kSums) {
        prefetch_line<Cache::kFirst>(indices + entry + kEntriesAhead);
        prefetch_line<Cache::kFirst>(weights + entry + kEntriesAhead);
        OARLOCK_UNROLL
        for (int turn = 0; turn < kSums; ++turn) {
          sums[turn] += term(entry + turn);
        }
      }
      OARLOCK_UNROLL
      for (const T& part : sums) {
        sum += part;
      }
    }
    for (; entry < end; ++entry) {
      sum += term(entry);
    }
    out[row] = sum;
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

template <class T, bool kScatters>
void times_vector(const gather::Stretch& stretch, oarlock::Strip indices, int64_t limit,
                  const void* weights, const void* x, void* out) {
  const auto run = [&]<class Index>(Index) {
    const auto walk = kScatters ? scatter_numbers<T, Index> : add_up_numbers<T, Index>;
    walk(stretch, reinterpret_cast<const Index*>(indices.data), limit,
         static_cast<const T*>(weights), static_cast<const T*>(x), static_cast<T*>(out));
  };
  indices.dtype == kInt32 ? run(int32_t{}) : run(int64_t{});
}

OARLOCK_END_TARGET
