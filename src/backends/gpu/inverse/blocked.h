// Large matrices, in global memory. One block eliminates a strip, a product takes its steps on the
// rest of its panel, and a deeper product takes the whole panel's steps on all the other columns.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/gpu/inverse/padding.h"
#include "backends/gpu/inverse/product.h"

namespace oarlock::gpu::inversion {

/// One tile wide. So a product can skip a panel, and the tile that reads a strip also writes it.
template <class T>
inline constexpr int kPanelWidth = Tiling<T>::kColumns;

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
    return {order,        entries + rows * order, factors + rows * kPanelWidth<T>,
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
      factor = entry;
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
      sum = store_column(problem, index, column, tops, work, work.findings->failure);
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

/// For a strip and its rows' steps.
template <class T>
OARLOCK_ANYWHERE int staging_packs(int order) {
  return order * int{sizeof(StripRow<T>) + sizeof(int)} / int{sizeof(Pack<T>)};
}

/// The strip is staged in shared memory, or in `overflow` if there is one.
template <class T>
__global__ __launch_bounds__(kMostStripThreads,
                             1) void eliminate_strips(Workspace<T> all, int64_t count,
                                                      Columns panel, int first, Pack<T>* overflow) {
  auto* const auction = shared_memory<Auction<T>>();
  const int order = all.order;
  for (const int64_t index : items_of_block(count)) {
    const Workspace<T> work = all[index];
    Pack<T>* const packs = overflow != nullptr ? overflow + index * staging_packs<T>(order)
                                               : reinterpret_cast<Pack<T>*>(auction + 1);
    int* const steps = reinterpret_cast<int*>(packs + order * Strip<T>::kPacks);
    const Strip<T> strip{packs, order, order, first, steps, work.pivots};
    const auto home_of = [&](int row) {
      return reinterpret_cast<StripRow<T>*>(&work.at(row, first));
    };

    for (const int row : share_of_block(order)) {
      const StripRow<T> values = *home_of(row);
      steps[row] = work.steps[row];
      strip.write(row, values);
    }
    int failure = work.findings->failure;
    eliminate_strip(strip, *auction, failure);
    for (const int row : share_of_block(order)) {
      *home_of(row) = strip.read(row);
      work.steps[row] = steps[row];
    }
    __syncthreads();

    if (thread_index() == 0) work.findings->failure = failure;
    OARLOCK_ROLLED
    for (const int place : share_of_block(kStripWidth * panel.count)) {
      work.take_factor({first, kStripWidth}, place / panel.count,
                       panel.first + place % panel.count);
    }
  }
}

template <class T>
__global__ void take_panel_factors(Workspace<T> all, int64_t count, Columns panel) {
  for (const int64_t item : items_of_block(count * panel.count)) {
    const Workspace<T> work = all[item / panel.count];
    for (const int column : share_of_block(work.order)) {
      work.take_factor(panel, static_cast<int>(item % panel.count), column);
    }
  }
}

template <class T>
__global__ void record_findings(Problem<T> problem, const Findings<RealOf<T>>* all) {
  for (const int64_t index : items_of_thread(problem.count)) {
    const Findings<RealOf<T>> findings = all[index];
    problem.record(index, findings.failure, findings.a_norm.value(), findings.y_norm.value());
  }
}

template <class T>
class BlockedInverse {
 public:
  BlockedInverse(const Call& call, const Queue& queue, const Problem<T>& problem)
      : queue_(queue), problem_(problem), order_(padded_order(problem.n)) {
    const int64_t rows = problem.count * order_;
    work_ = {order_,
             scratch<T>(call, rows * order_),
             scratch<T>(call, rows * kPanelWidth<T>),
             scratch<int>(call, rows),
             scratch<int>(call, rows),
             scratch<Findings<RealOf<T>>>(call, problem.count)};
    const int threads = static_cast<int>(std::bit_ceil<unsigned>(order_));
    strip_grid_ = {problem.count, std::clamp(threads, kMaxWarp, kMostStripThreads),
                   sizeof(Auction<T>)};
    const int staging_bytes = staging_packs<T>(order_) * int{sizeof(Pack<T>)};
    if (strip_grid_.shared_bytes + staging_bytes <= queue.chip().shared_bytes) {
      strip_grid_.shared_bytes += staging_bytes;
    } else {
      overflow_ = scratch<Pack<T>>(call, problem.count * staging_packs<T>(order_));
    }
  }

  void run() const {
    const Grid bands{problem_.count * ceil_div(order_, kBandWidth), kBandThreads,
                     kBandThreads * sizeof(RealOf<T>)};
    queue_.fill(work_.findings, 0, problem_.count * int64_t{sizeof(*work_.findings)});
    queue_.launch(copy_bands<T, true>, bands, problem_, work_);
    for (int first = 0; first < order_; first += kPanelWidth<T>) {
      const Columns panel{first, std::min(kPanelWidth<T>, order_ - first)};
      eliminate(panel);
      apply_to_the_rest(panel);
    }
    queue_.launch(copy_bands<T, false>, bands, problem_, work_);
    queue_.launch(record_findings<T>, threads_for(problem_.count), problem_, work_.findings);
  }

 private:
  void eliminate(Columns panel) const {
    for (int first = panel.first; first < panel.end(); first += kStripWidth) {
      queue_.launch(eliminate_strips<T>, strip_grid_, work_, problem_.count, panel, first,
                    overflow_);
      multiply(queue_, update({first, kStripWidth}, panel));
    }
  }

  void apply_to_the_rest(Columns panel) const {
    queue_.launch(take_panel_factors<T>, {problem_.count * panel.count, kBandThreads}, work_,
                  problem_.count, panel);
    Product<T> product = update(panel, {0, order_});
    product.skipped_column = panel.first;
    multiply(queue_, product);
  }

  /// Takes the steps of `done` on `targets`, once the factors are taken.
  [[nodiscard]] Product<T> update(Columns done, Columns targets) const {
    const int64_t entries = int64_t{order_} * order_;
    return {.left = {work_.entries + done.first, entries, order_, 1},
            .right = {work_.factors + targets.first, int64_t{order_} * kPanelWidth<T>, 1, order_},
            .result = work_.entries + targets.first,
            .matrix_stride = entries,
            .row_stride = order_,
            .count = problem_.count,
            .rows = order_,
            .columns = targets.count,
            .depth = done.count,
            .adds_to_result = true};
  }

  const Queue& queue_;
  Problem<T> problem_;
  int order_;
  Workspace<T> work_{};
  Grid strip_grid_{};
  Pack<T>* overflow_ = nullptr;
};

}  // namespace oarlock::gpu::inversion
