// Consecutive small matrices in shared memory. A block moves them as one run, whatever their order.
#pragma once

#include <cstdint>

#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::inversion {

/// Both strides are odd, so that neighbouring rows and matrices start in different banks.
class Stack {
 public:
  explicit OARLOCK_ANYWHERE constexpr Stack(int n)
      : n(n),
        row_stride(n | 1),
        matrix_stride(n * row_stride | 1),
        per_row_(kOne / n + 1),
        per_matrix_(kOne / (n * n) + 1) {}

  // A block moves kThreads * kShare entries at most. Fetching apart from delivering keeps all of a
  // thread's loads under way at once.

  template <int kThreads, int kShare, class T>
  OARLOCK_DEVICE void fetch(const T* from, int matrices, T (&share)[kShare]) const {
    for_each_entry<kThreads, kShare>(matrices,
                                     [&](int own, int flat) { share[own] = by_parts(from[flat]); });
  }

  template <int kThreads, int kShare, class T>
  OARLOCK_DEVICE void deliver(const T (&share)[kShare], int matrices, T* to) const {
    for_each_entry<kThreads, kShare>(matrices,
                                     [&](int own, int flat) { to[place_of(flat)] = share[own]; });
  }

  template <int kThreads, int kShare, class T>
  OARLOCK_DEVICE void store(const T* from, int matrices, T* to) const {
    for_each_entry<kThreads, kShare>(matrices,
                                     [&](int, int flat) { to[flat] = from[place_of(flat)]; });
  }

  int n;
  int row_stride;
  int matrix_stride;

 private:
  // A reciprocal in these units divides exactly, while dividend times divisor is less than this.
  static constexpr uint32_t kOne = 1U << 31;

  template <int kThreads, int kShare, class Visit>
  OARLOCK_DEVICE void for_each_entry(int matrices, Visit visit) const {
    OARLOCK_UNROLL
    for (int own = 0; own < kShare; ++own) {
      const int flat = own * kThreads + thread_index();
      if (flat < matrices * n * n) visit(own, flat);
    }
  }

  [[nodiscard]] OARLOCK_DEVICE int place_of(int flat) const {
    const uint64_t wide = static_cast<uint32_t>(flat);
    const auto rows = static_cast<int>(wide * per_row_ / kOne);
    const auto matrices = static_cast<int>(wide * per_matrix_ / kOne);
    return flat + rows * (row_stride - n) + matrices * (matrix_stride - n * row_stride);
  }

  uint32_t per_row_;
  uint32_t per_matrix_;
};

}  // namespace oarlock::gpu::inversion
