// Large matrices in global memory, and their way in and out.
#pragma once

#include "backends/gpu/inverse/padding.h"
#include "backends/gpu/inverse/product.h"

namespace oarlock::gpu::inversion {

/// One tile wide. So a product can skip a panel, and the tile that reads a strip also writes it.
inline constexpr int kPanelWidth = kTileColumns;

struct Columns {
  [[nodiscard]] OARLOCK_ANYWHERE int end() const { return first + count; }

  int first;
  int count;
};

/// The padded matrices of a batch, and what their elimination keeps.
template <class T>
struct Workspace {
  /// That of one matrix.
  OARLOCK_DEVICE Workspace operator[](int64_t index) const {
    const int64_t rows = index * order;
    return {order,        entries + rows * order, factors + rows * kPanelWidth,
            steps + rows, pivots + rows,          findings + index};
  }

  [[nodiscard]] OARLOCK_DEVICE T& at(int row, int column) const {
    return entries[int64_t{row} * order + column];
  }

  /// Moves an entry of a pivot row to the factors, as the product for the steps of `done` needs.
  /// Their own columns get factors of zero.
  OARLOCK_DEVICE void take_factor(Columns done, int step, int column) const {
    T factor{};
    if (column < done.first || column >= done.end()) {
      T& entry = at(pivots[done.first + step], column);
      factor = by_parts(entry);
      entry = T{};
    }
    factors[step * order + column] = factor;
  }

  int order;
  T* entries;
  /// A row for each step of a panel.
  T* factors;
  int* steps;
  int* pivots;
  Findings<RealOf<T>>* findings;
};

/// A block copies a band of columns, and several threads share each.
inline constexpr int kBandWidth = 32;
inline constexpr int kBandThreads = 256;

/// From `a` to the workspace, or from there to `y`. It finds the norm on the way.
template <class T, bool kIsLoad>
__global__ __launch_bounds__(kBandThreads) void copy_bands(Problem<T> problem, Workspace<T> all) {
  using Real = RealOf<T>;
  constexpr int kSharers = kBandThreads / kBandWidth;
  Real* const sums = shared_memory<Real>();
  const int bands = ceil_div(all.order, kBandWidth);
  const Strided<int> tops{thread_index() / kBandWidth * kStripWidth, all.order,
                          kSharers * kStripWidth};
  for (const int64_t item : items_of_block(problem.count * bands)) {
    const int64_t index = item / bands;
    const int column = static_cast<int>(item % bands) * kBandWidth + thread_index() % kBandWidth;
    const Workspace<T> work = all[index];
    Real sum = 0;
    if constexpr (kIsLoad) {
      if (column < work.order) sum = load_column(problem, index, column, tops, work);
    } else if (column < problem.n) {
      sum = store_column(problem, index, column, tops, work);
    }
    sums[thread_index()] = sum;
    __syncthreads();
    if (warp_index() == 0) {
      JointNorm<Real>& norm = kIsLoad ? work.findings->a_norm : work.findings->y_norm;
      norm.absorb(column_sum(sums + lane_index() % kBandWidth, kBandWidth, kSharers));
    }
    __syncthreads();
  }
}

}  // namespace oarlock::gpu::inversion
