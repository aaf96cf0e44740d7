// The panel path: a block of four warps for rows that share their columns. warpgroup_path.h takes
// its place for 16-bit floats on Hopper.
#pragma once

#include <utility>

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/panel_worker.h"
#include "backends/gpu/attention/staging.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// A warp's share of a task, for the sums from `first_value` on.
template <class Memory>
class PanelWarp {
 public:
  using Shape = typename Memory::Shape;
  using T = typename Shape::T;

  template <int... kOwn>
  OARLOCK_DEVICE PanelWarp(const Job<T>& job, const Assignment& assignment, const int32_t* rows,
                           Memory& memory, int first_value, std::integer_sequence<int, kOwn...>)
      : job_(job),
        memory_(memory),
        first_value_(first_value),
        has_rows_(rows[int64_t{first_tile()} * kTile] >= 0),
        workers_{Worker(job, assignment, rows, first_tile() + kOwn)...} {}

  /// Each of the columns' two vectors is copied while the other is multiplied, so one buffer for
  /// each is enough.
  OARLOCK_DEVICE void run(Stager<Memory>& stager, int chunks, int first_masked) {
    constexpr int kEarly = kPass == Pass::kForward ? 0 : 1;
    const auto start_chunk = [&](int chunk) {
      if (chunk == chunks) return;
      stager.move_to(chunk);
      stager.start_lines(kEarly);
    };
    start_chunk(0);
    OARLOCK_ROLLED
    for (int chunk = 0; chunk < chunks; ++chunk) {
      await_lines();
      stager.start_lines(1 - kEarly);
      const Notes<Shape>& notes = memory_.notes[chunk % 2];
      const bool is_masked = chunk >= first_masked;
      const bool works = has_pairs(notes, is_masked);
      Dots weights = {};
      Dots gradients = {};
      if (works) dot(kEarly, kEarly == 0 ? weights : gradients);
      await_lines();
      if (kPass != Pass::kKeys) start_chunk(chunk + 1);
      if (works) {
        weigh(weights, gradients, notes, is_masked);
        if (kPass != Pass::kQueries) add(1, weights);
      }
      if constexpr (kPass == Pass::kKeys) {
        __syncthreads();
        start_chunk(chunk + 1);
      }
      if (kPass != Pass::kForward && works) add(0, gradients);
    }
    OARLOCK_UNROLL
    for (Worker& worker : workers_) {
      worker.finish(first_value_);
    }
  }

 private:
  static constexpr Pass kPass = Shape::kPass;
  static constexpr int kRowTiles = Memory::kRowTiles;
  using Tiles = typename Shape::Tiles;
  using Worker = PanelWorker<Shape>;
  using Dots = typename Worker::Dots[kRowTiles];

  OARLOCK_DEVICE static int first_tile() { return warp_index() * kRowTiles; }

  OARLOCK_DEVICE static void await_lines() {
    finish_copies();
    __syncthreads();
  }

  /// Whether some row of this warp has some column of the chunk.
  [[nodiscard]] OARLOCK_DEVICE bool has_pairs(const Notes<Shape>& notes, bool is_masked) const {
    uint32_t rows = has_rows_ && !is_masked ? 1 : 0;
    if (has_rows_ && is_masked) {
      const int line = lane_index() % (Shape::kLines / 2) * 2;
      OARLOCK_UNROLL
      for (int own = 0; own < kRowTiles; ++own) {
        rows |= notes.masks[first_tile() + own][line] | notes.masks[first_tile() + own][line + 1];
      }
    }
    return ballot(rows != 0) != 0;
  }

  OARLOCK_DEVICE void dot(int which, Dots& dots) const {
    Tiles::template dot<Memory::kRowWidth, Memory::kStride>(
        &memory_.rows[which].values[first_tile() * kTile * Memory::kStride],
        memory_.lines[which].values, job_.columns[which].width, dots);
  }

  OARLOCK_DEVICE void weigh(Dots& weights, Dots& gradients, const Notes<Shape>& notes,
                            bool is_masked) {
    if constexpr (kPass != Pass::kForward) dot(0, weights);
    OARLOCK_UNROLL
    for (int own = 0; own < kRowTiles; ++own) {
      if constexpr (kPass == Pass::kForward) {
        workers_[own].weigh(weights[own], notes, is_masked);
        workers_[own].fade();
      } else {
        workers_[own].differentiate(weights[own], gradients[own], notes, is_masked);
      }
    }
  }

  OARLOCK_DEVICE void add(int which, const Dots& weights) {
    Tiles::template add<Shape::kSumWidth, Memory::kStride>(
        weights, memory_.lines[which].values + first_value_,
        job_.columns[which].width - first_value_,
        job_.rounds, [&](int own) -> auto& { return workers_[own].sums[which]; });
  }

  const Job<T>& job_;
  Memory& memory_;
  int first_value_;
  bool has_rows_;
  Worker workers_[kRowTiles];
};

template <class Memory, class T>
OARLOCK_DEVICE void attend_panel(const Job<T>& job, int64_t work, int first_value) {
  using Shape = typename Memory::Shape;
  Memory& memory = *shared_memory<Memory>();
  const int64_t copy = work / job.plan.panel_tasks.size;
  const Task task =
      job.task_of(job.plan.panel_tasks, work - copy * job.plan.panel_tasks.size, copy);
  const Assignment assignment{job.head_of(task.head, copy), copy, task.first_partial, work};
  const int32_t* rows = &job.plan.panel_rows[task.owner * Memory::kRows];
  Stager<Memory> stager(job, task, assignment.head, memory);
  stager.start_rows(rows);
  PanelWarp<Memory>(job, assignment, rows, memory, first_value,
                    std::make_integer_sequence<int, Memory::kRowTiles>())
      .run(stager, chunks_of<Shape>(task), first_masked_chunk<Shape>(job, task));
}

template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kIsTall>
__global__ void __launch_bounds__(kPanelWarps* kWarp) attend_panels(const Job<T> job) {
  constexpr bool kNeedsMatrixUnit = kIsTall || kWidth > 128;
  if constexpr (!(kIsHalf<T> && kHasWarpgroups) && (kHasMatrixUnit || !kNeedsMatrixUnit)) {
    using Memory = Staged<T, kPass, kWidth, kAdjusts, kIsTall>;
    for (const int64_t work : items_of_block(job.plan.panel_tasks.size * job.copies)) {
      OARLOCK_ROLLED
      for (int first = 0; first < kWidth; first += Memory::kSumWidth) {
        attend_panel<Memory>(job, work, first);
        __syncthreads();
      }
    }
  }
}

}  // namespace oarlock::gpu::attention
