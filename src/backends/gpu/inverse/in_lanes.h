// Small matrices: each in the registers of a group of lanes, with a row to a lane.
//
// A lane loads and stores a column, which coalesces and gives it that column's sum. A tile of
// shared memory turns columns into rows and back, and undoes the pivoting on the way.
#pragma once

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/problem.h"
#include "backends/gpu/inverse/step.h"

namespace oarlock::gpu::inversion {

/// For orders up to kWidth. Lanes without a row stay, since shuffles need the whole warp.
template <class T, int kWidth>
class LaneGroup {
 public:
  using Real = RealOf<T>;
  static constexpr int kLanes = kWidth <= 8 ? 8 : kWidth <= 16 ? 16 : 32;
  static constexpr int kPerBlock = kMaxWarp / kLanes;
  static constexpr int kStride = kWidth + 1;
  static constexpr int kTileEntries = kWidth * kStride;

  explicit OARLOCK_DEVICE LaneGroup(int n, bool has_matrix)
      : n_(n),
        lane_(thread_index() % kLanes),
        has_row_(has_matrix && lane_ < n),
        tile_(shared_memory<T>() + thread_index() / kLanes * kTileEntries) {}

  /// Returns the norm.
  OARLOCK_DEVICE Real load(const T* a) {
    T column[kWidth] = {};
    const T* entry = a + lane_;
    OARLOCK_UNROLL
    for (int row = 0; row < kWidth; ++row, entry += n_) {
      if (row < n_ && has_row_) column[row] = by_parts(*entry);
    }
    OARLOCK_UNROLL
    for (int row = 0; row < kWidth; ++row) {
      if (lane_ < kWidth) tile_[row * kStride + lane_] = column[row];
    }
    sync_warp();
    OARLOCK_UNROLL
    for (int place = 0; place < kWidth; ++place) {
      row_[place] = tile_[smaller(lane_, kWidth - 1) * kStride + place];
    }
    return largest_sum_of_lanes(has_row_ ? column_sum(tile_ + lane_, kStride, n_) : 0, kLanes);
  }

  /// Returns what Pivot::note kept.
  OARLOCK_DEVICE Real eliminate() {
    Real largest_pivot = 0;
    OARLOCK_ROLLED
    for (int step = 0; step < n_; ++step) {
      const int bid = has_row_ && step_ == kUnused ? bid_of(row_[0]) : kNoBid;
      const int chosen = highest_bidder(bid, kLanes);
      const int source = lane_index() - lane_ + chosen;
      const Pivot<T> pivot(shuffle(row_[0], source));
      pivot.note(largest_pivot);
      take_step(row_, lane_ == chosen, pivot,
                [&](int column) { return shuffle(row_[column], source); });
      if (lane_ == chosen) step_ = step;
    }
    return largest_pivot;
  }

  /// Returns the norm.
  OARLOCK_DEVICE Real store(T* y) const {
    sync_warp();
    OARLOCK_UNROLL
    for (int place = 0; place < kWidth; ++place) {
      if (has_row_) tile_[step_ * kStride + place] = row_[place];
    }
    sync_warp();
    Real sum = 0;
    if (has_row_) {
      // The rows have turned n times, so the last n places hold their entries.
      const int column = kWidth - n_ + step_;
      OARLOCK_ROLLED
      for (int row = 0; row < n_; ++row) {
        const T entry = by_parts(tile_[row * kStride + column]);
        y[row * n_ + lane_] = entry;
        sum += magnitude(entry);
      }
    }
    sync_warp();
    return largest_sum_of_lanes(sum, kLanes);
  }

 private:
  int n_;
  int lane_;
  bool has_row_;
  T* tile_;
  int step_ = kUnused;
  T row_[kWidth];
};

template <class T, int kWidth>
__global__ __launch_bounds__(kMaxWarp) void invert_in_lanes(Problem<T> problem) {
  using Group = LaneGroup<T, kWidth>;
  for (const int64_t item : items_of_block(ceil_div(problem.count, Group::kPerBlock))) {
    const int64_t index = item * Group::kPerBlock + thread_index() / Group::kLanes;
    const int64_t start = index * problem.n * problem.n;
    Group group(problem.n, index < problem.count);
    const RealOf<T> a_norm = group.load(problem.a + start);
    const RealOf<T> largest_pivot = group.eliminate();
    const RealOf<T> y_norm = group.store(problem.y + start);
    if (index < problem.count && thread_index() % Group::kLanes == 0) {
      problem.record(index, largest_pivot, a_norm, y_norm);
    }
  }
}

template <int kWidth, class T>
void launch_in_lanes(const Call& call, const Problem<T>& problem) {
  using Group = LaneGroup<T, kWidth>;
  constexpr int kBytes = Group::kPerBlock * Group::kTileEntries * int{sizeof(T)};
  call.launch(invert_in_lanes<T, kWidth>,
              {ceil_div(problem.count, Group::kPerBlock), kMaxWarp, kBytes}, problem);
}

}  // namespace oarlock::gpu::inversion
