// The tiniest matrices: each in the registers of one thread.
#pragma once

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/problem.h"
#include "backends/gpu/inverse/stack.h"
#include "backends/gpu/inverse/step.h"

namespace oarlock::gpu::inversion {

inline constexpr int kTinyThreads = 128;

template <class T, int kOrder>
class TinyMatrix {
 public:
  explicit OARLOCK_DEVICE TinyMatrix(const T* from, int stride) {
    OARLOCK_UNROLL
    for (int row = 0; row < kOrder; ++row) {
      steps_[row] = kUnused;
      OARLOCK_UNROLL
      for (int column = 0; column < kOrder; ++column) {
        rows_[row][column] = from[row * stride + column];
      }
    }
  }

  /// Returns what Pivot::note kept.
  OARLOCK_DEVICE RealOf<T> eliminate() {
    RealOf<T> largest_pivot = 0;
    OARLOCK_ROLLED
    for (int step = 0; step < kOrder; ++step) {
      T pivot_row[kOrder] = {};
      const int chosen = choose_pivot_row(pivot_row);
      const Pivot<T> pivot(pivot_row[0]);
      pivot.note(largest_pivot);
      OARLOCK_UNROLL
      for (int row = 0; row < kOrder; ++row) {
        take_step(rows_[row], row == chosen, pivot, [&](int column) { return pivot_row[column]; });
        steps_[row] = row == chosen ? step : steps_[row];
        pivots_[row] = row == step ? chosen : pivots_[row];
      }
    }
    return largest_pivot;
  }

  OARLOCK_DEVICE void write_inverse(T* to, int stride) const {
    OARLOCK_UNROLL
    for (int row = 0; row < kOrder; ++row) {
      OARLOCK_UNROLL
      for (int column = 0; column < kOrder; ++column) {
        to[steps_[row] * stride + pivots_[column]] = by_parts(rows_[row][column]);
      }
    }
  }

 private:
  OARLOCK_DEVICE int choose_pivot_row(T (&pivot_row)[kOrder]) const {
    int most = kNoBid;
    int chosen = 0;
    OARLOCK_UNROLL
    for (int row = 0; row < kOrder; ++row) {
      const int bid = steps_[row] == kUnused ? bid_of(rows_[row][0]) : kNoBid;
      OARLOCK_UNROLL
      for (int column = 0; column < kOrder; ++column) {
        pivot_row[column] = choose(bid > most, rows_[row][column], pivot_row[column]);
      }
      chosen = bid > most ? row : chosen;
      most = larger(most, bid);
    }
    return chosen;
  }

  T rows_[kOrder][kOrder];
  int steps_[kOrder];
  int pivots_[kOrder] = {};
};

template <int kOrder, class T>
OARLOCK_DEVICE RealOf<T> one_norm(const T* matrix, int stride) {
  RealOf<T> norm = 0;
  OARLOCK_ROLLED
  for (int column = 0; column < kOrder; ++column) {
    RealOf<T> sum = 0;
    OARLOCK_UNROLL
    for (int row = 0; row < kOrder; ++row) {
      sum += magnitude(matrix[row * stride + column]);
    }
    norm = larger_sum(norm, sum);
  }
  return norm;
}

template <class T, int kOrder>
__global__ __launch_bounds__(kTinyThreads) void invert_in_threads(Problem<T> problem) {
  constexpr Stack kStack(kOrder);
  constexpr int kEntries = kOrder * kOrder;
  T* const stack = shared_memory<T>();
  T* const own = stack + thread_index() * kStack.matrix_stride;
  for (const int64_t item : items_of_block(ceil_div(problem.count, kTinyThreads))) {
    const int64_t first = item * kTinyThreads;
    const int matrices = at_most(kTinyThreads, problem.count - first);
    T share[kEntries] = {};
    kStack.fetch<kTinyThreads>(problem.a + first * kEntries, matrices, share);
    kStack.deliver<kTinyThreads>(share, matrices, stack);
    __syncthreads();
    if (thread_index() < matrices) {
      const RealOf<T> a_norm = one_norm<kOrder>(own, kStack.row_stride);
      TinyMatrix<T, kOrder> matrix(own, kStack.row_stride);
      const RealOf<T> largest_pivot = matrix.eliminate();
      matrix.write_inverse(own, kStack.row_stride);
      problem.record(first + thread_index(), largest_pivot, a_norm,
                     one_norm<kOrder>(own, kStack.row_stride));
    }
    __syncthreads();
    kStack.store<kTinyThreads, kEntries>(stack, matrices, problem.y + first * kEntries);
    __syncthreads();
  }
}

template <int kOrder, class T>
void launch_in_threads(const Call& call, const Problem<T>& problem) {
  const int bytes = kTinyThreads * Stack(kOrder).matrix_stride * int{sizeof(T)};
  call.launch(invert_in_threads<T, kOrder>,
              {ceil_div(problem.count, kTinyThreads), kTinyThreads, bytes}, problem);
}

}  // namespace oarlock::gpu::inversion
