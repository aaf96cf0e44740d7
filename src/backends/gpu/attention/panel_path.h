// The panel path: a block for 64 rows that share their columns, and a warp for each 16 of them.
// warpgroup_path.h takes its place for 16-bit floats on Hopper.
#pragma once

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/panel_worker.h"
#include "backends/gpu/attention/staging.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// Whether some row of a warp has some column of a chunk.
template <int kLines>
OARLOCK_DEVICE bool has_any(const uint16_t (&masks)[kLines]) {
  const int pair = lane_index() % (kLines / 2) * 2;
  return ballot((masks[pair] | masks[pair + 1]) != 0) != 0;
}

template <class Memory, class Shape = typename Memory::Shape>
OARLOCK_DEVICE void add_chunk(const Job<typename Shape::T>& job, const Memory& memory,
                              const typename Memory::Chunk& chunk, bool is_masked,
                              PanelWorker<Shape>& worker) {
  using Tiles = typename Shape::Tiles;
  using Dots = typename PanelWorker<Shape>::Dots;
  constexpr int kStride = Memory::kStride;
  const auto dot = [&](int which, Dots& dots) {
    Tiles::template dot<Shape::kSumWidth, kStride>(
        &memory.rows[which][warp_index() * kTile * kStride], chunk.lines[which],
        job.columns[which].width, dots);
  };
  const auto add = [&](int which, const Dots& weights) {
    Tiles::template add<kStride>(weights, chunk.lines[which], job.columns[which].width, job.rounds,
                                 worker.sums[which]);
  };
  Dots weights = {};
  dot(0, weights);
  if constexpr (Shape::kPass == Pass::kForward) {
    worker.weigh(weights, chunk.notes, is_masked);
    worker.fade();
  } else {
    Dots gradients = {};
    dot(1, gradients);
    worker.differentiate(weights, gradients, chunk.notes, is_masked);
    add(0, gradients);
  }
  if constexpr (Shape::kPass != Pass::kQueries) add(1, weights);
}

template <class Memory, class T>
OARLOCK_DEVICE void attend_panel(const Job<T>& job, int64_t work) {
  using Shape = typename Memory::Shape;
  Memory& memory = *shared_memory<Memory>();
  const int64_t copy = work / job.plan.panel_tasks.size;
  const Task task =
      job.task_of(job.plan.panel_tasks, work - copy * job.plan.panel_tasks.size, copy);
  const Assignment assignment{job.head_of(task.head, copy), copy, task.first_partial, work};
  const int32_t* rows = &job.plan.panel_rows[task.owner * kPanelRows];
  start_rows(job, assignment.head, rows, memory);

  ColumnWalk<Shape> walk(job, task, assignment.head);
  PanelWorker<Shape> worker(job, assignment, rows, warp_index());
  const bool has_rows = rows[int64_t{warp_index()} * kTile] >= 0;
  const int chunks = chunks_of<Shape>(task);
  const int first_masked = first_masked_chunk<Shape>(job, task);
  // With two stages, a chunk is copied while the one before it is worked on.
  constexpr int kAhead = Memory::kStages - 1;
  for (int chunk = -kAhead; chunk < chunks; ++chunk) {
    if (kAhead > 0 && chunk >= 0) finish_copies();
    if (chunk + kAhead > 0) __syncthreads();
    if (const int next = chunk + kAhead; next < chunks) {
      start_chunk<Memory>(job, assignment.head, walk, memory.row_keys,
                          memory.chunks[next % Memory::kStages]);
    }
    if (kAhead == 0) __syncthreads();
    if (chunk < 0 || !has_rows) continue;
    const typename Memory::Chunk& own = memory.chunks[chunk % Memory::kStages];
    const bool is_masked = chunk >= first_masked;
    if (!is_masked || has_any(own.notes.masks[warp_index()])) {
      add_chunk(job, memory, own, is_masked, worker);
    }
  }
  worker.finish();
}

template <class T, Pass kPass, int kWidth, bool kAdjusts>
__global__ void __launch_bounds__(kPanelWarps* kWarp) attend_panels(const Job<T> job) {
  if constexpr (!(kIsHalf<T> && kHasWarpgroups)) {
    for (const int64_t work : items_of_block(job.plan.panel_tasks.size * job.copies)) {
      attend_panel<Staged<T, kPass, kWidth, kAdjusts>>(job, work);
      __syncthreads();
    }
  }
}

}  // namespace oarlock::gpu::attention
