// Medium matrices: each in the shared memory of one block. A strip is eliminated by itself, and its
// steps are then taken on the other columns in one pass.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/padding.h"

namespace oarlock::gpu::inversion {

/// There is a thread for each row or column, so this also bounds the order.
inline constexpr int kMostSharedThreads = 256;

/// Packs run down the columns, as in a Strip. The stride is odd, so rows have no bank conflicts
/// either.
template <class T>
struct SharedMatrix {
  static constexpr int kCount = Pack<T>::kCount;

  struct Header {
    Auction<T> auction;
    Findings<RealOf<T>> findings;
  };

  static int bytes_for(int order) {
    return int{sizeof(Header)} + order * ((order + 1) * int{sizeof(T)} + 2 * int{sizeof(int)});
  }

  explicit OARLOCK_DEVICE SharedMatrix(int order)
      : order(order),
        stride(order + 1),
        header(shared_memory<Header>()),
        steps(reinterpret_cast<int*>(header + 1)),
        pivots(steps + order),
        packs(reinterpret_cast<Pack<T>*>(pivots + order)) {}

  [[nodiscard]] OARLOCK_DEVICE T& at(int row, int column) const {
    return packs[column / kCount * stride + row].items[column % kCount];
  }
  [[nodiscard]] OARLOCK_DEVICE Strip<T> strip(int first) const {
    return {packs + first / kCount * stride, stride, order, first, steps, pivots};
  }

  int order;
  int stride;
  Header* header;
  int* steps;
  int* pivots;
  Pack<T>* packs;
};

/// A thread keeps the pivot rows' entries of one pack of columns, and takes every few rows of it.
template <class T>
OARLOCK_DEVICE void apply_strip(const SharedMatrix<T>& matrix, const Strip<T>& strip) {
  constexpr int kCount = Pack<T>::kCount;
  const int other_packs = (matrix.order - kStripWidth) / kCount;
  const int sharers = thread_count() / other_packs;
  const int top = thread_index() / other_packs;
  int pack = thread_index() % other_packs;
  if (pack * kCount >= strip.first_step) pack += Strip<T>::kPacks;
  Pack<T>* const column = matrix.packs + pack * matrix.stride;

  Pack<T> factors[kStripWidth];
  OARLOCK_UNROLL
  for (int step = 0; step < kStripWidth; ++step) {
    factors[step] = column[matrix.pivots[strip.first_step + step]];
  }
  __syncthreads();
  if (top >= sharers) return;
  OARLOCK_ROLLED
  for (int row = top; row < matrix.order; row += sharers) {
    const StripRow<T> multipliers = strip.read(row);
    const bool is_pivot_row = matrix.steps[row] >= strip.first_step;
    Pack<T> entries = column[row];
    OARLOCK_UNROLL
    for (int item = 0; item < kCount; ++item) {
      T sum{};
      OARLOCK_UNROLL
      for (int step = 0; step < kStripWidth; ++step) {
        sum = multiply_add(multipliers.items[step], factors[step].items[item], sum);
      }
      // Added last, a large entry is rounded once.
      entries.items[item] = sum + choose(is_pivot_row, T{}, entries.items[item]);
    }
    column[row] = entries;
  }
}

template <class T>
__global__ __launch_bounds__(kMostSharedThreads) void invert_in_shared(Problem<T> problem) {
  const SharedMatrix<T> matrix(padded_order(problem.n));
  auto& [auction, findings] = *matrix.header;
  const Strided<int> tops{0, matrix.order, kStripWidth};
  const int column = thread_index();
  for (const int64_t index : items_of_block(problem.count)) {
    if (thread_index() == 0) findings = {};
    const RealOf<T> a_sum =
        column < matrix.order ? load_column(problem, index, column, tops, matrix) : 0;
    __syncthreads();
    findings.a_norm.absorb(a_sum);

    RealOf<T> largest_pivot = 0;
    for (int first = 0; first < matrix.order; first += kStripWidth) {
      eliminate_strip(matrix.strip(first), problem.n, auction, largest_pivot);
      __syncthreads();
      apply_strip(matrix, matrix.strip(first));
      __syncthreads();
    }

    findings.y_norm.absorb(column < problem.n ? store_column(problem, index, column, tops, matrix)
                                              : 0);
    __syncthreads();
    if (thread_index() == 0) {
      problem.record(index, largest_pivot, findings.a_norm.value(), findings.y_norm.value());
    }
  }
}

template <class T>
bool fits_in_shared(const Chip& chip, int n) {
  return n <= kMostSharedThreads &&
         SharedMatrix<T>::bytes_for(padded_order(n)) <= chip.shared_bytes;
}

template <class T>
void launch_in_shared(const Call& call, const Problem<T>& problem) {
  const int bytes = SharedMatrix<T>::bytes_for(padded_order(problem.n));
  // Threads without a row slow the strips down, and pay only where few blocks fit a processor.
  const int threads = 3 * bytes > call.chip().shared_bytes
                          ? kMostSharedThreads
                          : static_cast<int>(std::bit_ceil<unsigned>(problem.n));
  call.launch(invert_in_shared<T>, {problem.count, std::max(threads, kMaxWarp), bytes}, problem);
}

}  // namespace oarlock::gpu::inversion
