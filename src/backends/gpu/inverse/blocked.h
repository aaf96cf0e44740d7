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

/// The block copies from(place) to to(place).
template <class From, class To>
OARLOCK_DEVICE void copy_packs(int count, From from, To to) {
  load_together<4>(
      count, thread_count(),
      [&](int place) { return *reinterpret_cast<const uint4*>(from(place)); },
      [&](int place, uint4 pack) { *reinterpret_cast<uint4*>(to(place)) = pack; });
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
class BlockedInverse {
 public:
  BlockedInverse(const Call& call, const Problem<T>& problem)
      : call_(call), problem_(problem), order_(padded_order(problem.n)) {
    const int64_t rows = problem.count * order_;
    work_ = {order_,
             call.room<T>(rows * order_),
             call.room<T>(rows * kPanelWidth),
             call.room<int>(rows),
             call.room<int>(rows),
             call.room<Findings<RealOf<T>>>(problem.count)};
    const int threads = static_cast<int>(std::bit_ceil<unsigned>(order_));
    strip_grid_ = {problem.count, std::clamp(threads, kMaxWarp, kMostStripThreads),
                   sizeof(Auction<T>)};
    const int staging_bytes = staging_packs<T>(order_) * int{sizeof(Pack<T>)};
    if (strip_grid_.shared_bytes + staging_bytes <= call.chip().shared_bytes) {
      strip_grid_.shared_bytes += staging_bytes;
    } else {
      overflow_ = call.room<Pack<T>>(problem.count * staging_packs<T>(order_));
    }
  }

  void run() const {
    const Grid bands{problem_.count * ceil_div(order_, kBandWidth), kBandThreads,
                     kBandThreads * sizeof(RealOf<T>)};
    call_.fill(work_.findings, 0, problem_.count * int64_t{sizeof(*work_.findings)});
    call_.launch(copy_bands<T, true>, bands, problem_, work_);
    for (int first = 0; first < order_; first += kPanelWidth) {
      const Columns panel{first, std::min(kPanelWidth, order_ - first)};
      eliminate(panel);
      apply_to_the_rest(panel);
    }
    call_.launch(copy_bands<T, false>, bands, problem_, work_);
    const Problem<T>& problem = problem_;
    const Findings<RealOf<T>>* all = work_.findings;
    call_.for_each(problem.count, [=] __device__(int64_t index) {
      const auto [a_norm, y_norm, largest_pivot] = all[index];
      problem.record(index, largest_pivot, a_norm.value(), y_norm.value());
    });
  }

 private:
  void eliminate(Columns panel) const {
    for (int first = panel.first; first < panel.end(); first += kStripWidth) {
      call_.launch(eliminate_strips<T>, strip_grid_, work_, problem_.count, problem_.n, panel,
                   first, overflow_);
      update({first, kStripWidth}, panel, -1);
    }
  }

  void apply_to_the_rest(Columns panel) const {
    call_.launch(take_panel_factors<T>, {problem_.count * panel.count, kBandThreads}, work_,
                 problem_.count, panel);
    update(panel, {0, order_}, panel.first);
  }

  /// Takes the steps of `done` on `targets`, once the factors are taken.
  void update(Columns done, Columns targets, int skipped_column) const {
    const auto columns_of = [&](const T* all, Columns own, int rows, int all_rows) {
      return batch_at(all + own.first, problem_.count, rows, own.count, order_,
                      int64_t{all_rows} * order_);
    };
    multiply<T>(
        call_, columns_of(work_.entries, done, order_, order_),
        columns_of(work_.factors, targets, done.count, kPanelWidth),
        {columns_of(work_.entries, targets, order_, order_), Outcome::kAddedSums, skipped_column});
  }

  const Call& call_;
  Problem<T> problem_;
  int order_;
  Workspace<T> work_{};
  Grid strip_grid_{};
  Pack<T>* overflow_ = nullptr;
};

}  // namespace oarlock::gpu::inversion
