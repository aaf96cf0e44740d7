// The products' kernels for integers and complex numbers, as loops that the compiler vectorises.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

/// std::complex's product calls the runtime library to rescue infinities.
template <class Real>
struct PlainComplex {
  OARLOCK_INLINE PlainComplex operator*(PlainComplex y) const {
    return {re * y.re - im * y.im, re * y.im + im * y.re};
  }
  OARLOCK_INLINE void operator+=(PlainComplex y) {
    re += y.re;
    im += y.im;
  }

  Real re;
  Real im;
};

template <class T>
OARLOCK_INLINE void add_multiple(T weight, const T* __restrict terms, int64_t width,
                                 T* __restrict sums) {
  for (int64_t column = 0; column < width; ++column) {
    sums[column] += weight * terms[column];
  }
}

template <class T>
void add_up_others(const gather::Stretch& stretch, const void* given, const gather::Rows& x,
                   const gather::Rows& out) {
  const auto* weights = static_cast<const T*>(given);
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    T* sums = out.at<T>(row);
    const int64_t end = stretch.starts[row + 1];
    std::fill_n(sums, x.width, T{});
    for (; entry < end; ++entry) {
      prefetch_line<Cache::kFirst>(x.at(stretch.others[entry + gather::kAhead]));
      add_multiple(weights[entry], x.at<const T>(stretch.others[entry]), x.width, sums);
    }
  }
}

template <class T>
void scatter_others(const gather::Stretch& stretch, const void* weights, const gather::Rows& x,
                    const gather::Rows& out) {
  for (int64_t row = 0, entry = 0; row < stretch.rows; ++row) {
    for (const int64_t end = stretch.starts[row + 1]; entry < end; ++entry) {
      add_multiple(static_cast<const T*>(weights)[entry], x.at<const T>(row), x.width,
                   out.at<T>(stretch.others[entry]));
    }
  }
}

template <class T>
void dots_of_others(const gather::Stretch& stretch, const gather::Rows& own, const gather::Rows& x,
                    double /*factor*/, void* scores, gather::Write write) {
  constexpr int kSums = kVectorBytes / sizeof(T) * 2;
  for (int64_t entry = 0; entry < stretch.entries; ++entry) {
    const T* first = own.at<const T>(stretch.own[entry]);
    const T* second = x.at<const T>(stretch.others[entry]);
    prefetch_line<Cache::kFirst>(x.at(stretch.others[entry + gather::kAhead]));
    std::array<T, kSums> sums{};
    int64_t column = 0;
    for (; column + kSums <= x.width; column += kSums) {
      for (int lane = 0; lane < kSums; ++lane) {
        sums[lane] += first[column + lane] * second[column + lane];
      }
    }
    T sum = write == gather::Write::kAdd ? static_cast<T*>(scores)[entry] : T{};
    for (const T& part : sums) {
      sum += part;
    }
    for (; column < x.width; ++column) {
      sum += first[column] * second[column];
    }
    static_cast<T*>(scores)[entry] = sum;
  }
}

OARLOCK_END_TARGET
