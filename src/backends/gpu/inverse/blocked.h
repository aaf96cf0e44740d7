// Large matrices, in global memory. One block eliminates a strip, a product takes its steps on the
// rest of its panel, and a deeper product takes the whole panel's steps on all the other columns.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/gpu/inverse/workspace.h"

namespace oarlock::gpu::inversion {

/// For a strip, with an odd stride, and for its rows' steps.
template <class T>
OARLOCK_ANYWHERE int staging_packs(int order) {
  return (order + 1) * Strip<T>::kPacks + order / Pack<int>::kCount;
}

/// The block copies from(place) to to(place), with a few loads of each thread under way together.
template <class From, class To>
OARLOCK_DEVICE void copy_packs(int count, From from, To to) {
  constexpr int kTogether = 4;
  OARLOCK_ROLLED
  for (int first = thread_index(); first < count; first += kTogether * thread_count()) {
    uint4 packs[kTogether] = {};
    OARLOCK_UNROLL
    for (int own = 0; own < kTogether; ++own) {
      const int place = first + own * thread_count();
      if (place < count) packs[own] = *reinterpret_cast<const uint4*>(from(place));
    }
    OARLOCK_UNROLL
    for (int own = 0; own < kTogether; ++own) {
      const int place = first + own * thread_count();
      if (place < count) *reinterpret_cast<uint4*>(to(place)) = packs[own];
    }
  }
}

/// The strip is staged in shared memory, or in `overflow` if there is one.
template <class T>
__global__ __launch_bounds__(kMostStripThreads,
                             1) void eliminate_strips(Workspace<T> all, int64_t count, int n,
                                                      Columns panel, int first, Pack<T>* overflow) {
  constexpr int kPacks = Strip<T>::kPacks;
  constexpr int kCount = Pack<T>::kCount;
  auto* const auction = shared_memory<Auction<T>>();
  const int order = all.order;
  const int stride = order + 1;
  for (const int64_t index : items_of_block(count)) {
    const Workspace<T> work = all[index];
    Pack<T>* const packs = overflow != nullptr ? overflow + index * staging_packs<T>(order)
                                               : reinterpret_cast<Pack<T>*>(auction + 1);
    int* const steps = reinterpret_cast<int*>(packs + stride * kPacks);
    const auto staged = [&](int place) {
      return packs + (place % kPacks * stride + place / kPacks);
    };
    const auto home = [&](int place) {
      return reinterpret_cast<Pack<T>*>(work.entries) +
             (int64_t{place / kPacks} * (order / kCount) + first / kCount + place % kPacks);
    };

    copy_packs(order * kPacks, home, staged);
    copy_packs(
        order / Pack<int>::kCount,
        [&](int place) { return reinterpret_cast<Pack<int>*>(work.steps) + place; },
        [&](int place) { return reinterpret_cast<Pack<int>*>(steps) + place; });
    RealOf<T> largest_pivot = work.findings->largest_pivot;
    __syncthreads();
    eliminate_strip<T>({packs, stride, order, first, steps, work.pivots}, n, *auction,
                       largest_pivot);
    __syncthreads();

    copy_packs(order * kPacks, staged, home);
    if (const int step = first + thread_index(); thread_index() < kStripWidth)
      work.steps[work.pivots[step]] = step;
    if (thread_index() == 0) work.findings->largest_pivot = largest_pivot;
    OARLOCK_ROLLED
    for (const int place : share_of_block(kStripWidth * panel.count)) {
      work.take_factor({first, kStripWidth}, place / panel.count,
                       panel.first + place % panel.count);
    }
    __syncthreads();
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
    problem.record(index, findings.largest_pivot, findings.a_norm.value(), findings.y_norm.value());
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
      queue_.launch(eliminate_strips<T>, strip_grid_, work_, problem_.count, problem_.n, panel,
                    first, overflow_);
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
