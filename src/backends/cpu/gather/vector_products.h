// A sparse matrix times a vector (SpMV). Each term takes three loads, which set the pace, so a
// gather instruction would gain nothing.
#pragma once

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd.h"

OARLOCK_BEGIN_TARGET

/// Keeps the compiler from vectorising the loop, with shuffles that cost more than they save.
template <class T>
OARLOCK_INLINE T in_register(T term) {
  if constexpr (std::is_floating_point_v<T>) return in_order(term);
  return term;
}

template <class T, class Index>
OARLOCK_NOINLINE void add_up_numbers(const gather::Stretch stretch, const Index* indices,
                                     const T* weights, const T* x, T* out) {
  // A shorter row is one loop, whose end is the only branch to mispredict.
  constexpr int kLongRow = 24;
  constexpr int kSums = 4;
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    const int64_t end = stretch.starts[row + 1];
    T sum{};
    if (end - entry >= kLongRow) {
      T sums[kSums] = {};
      for (; entry + kSums <= end; entry += kSums) {
        OARLOCK_UNROLL
        for (int turn = 0; turn < kSums; ++turn) {
          sums[turn] += in_register(weights[entry + turn] * x[indices[entry + turn]]);
        }
      }
      OARLOCK_UNROLL
      for (const T& part : sums) {
        sum += part;
      }
    }
    for (; entry < end; ++entry) {
      sum += in_register(weights[entry] * x[indices[entry]]);
    }
    out[row] = sum;
  }
}

template <class T, class Index>
OARLOCK_NOINLINE void scatter_numbers(const gather::Stretch stretch, const Index* indices,
                                      const T* weights, const T* x, T* out) {
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    const T own = x[row];
    for (const int64_t end = stretch.starts[row + 1]; entry < end; ++entry) {
      out[indices[entry]] += weights[entry] * own;
    }
  }
}

template <class T, bool kScatters>
void times_vector(const gather::Stretch& stretch, oarlock::Strip indices, const void* weights,
                  const void* x, void* out) {
  const auto run = [&]<class Index>(Index) {
    (kScatters ? scatter_numbers<T, Index>
               : add_up_numbers<T, Index>)(stretch, reinterpret_cast<const Index*>(indices.data),
                                           static_cast<const T*>(weights), static_cast<const T*>(x),
                                           static_cast<T*>(out));
  };
  indices.dtype == kInt32 ? run(int32_t{}) : run(int64_t{});
}

OARLOCK_END_TARGET
