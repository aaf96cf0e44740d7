// Choosing a pass's kernels, and launching them.
#pragma once

#include "backends/gpu/attention/finishing.h"
#include "backends/gpu/attention/panel_path.h"
#include "backends/gpu/attention/planner.h"
#include "backends/gpu/attention/row_path.h"
#include "backends/gpu/attention/warpgroup_kernels.h"

namespace oarlock::gpu::attention {

template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kIsTall>
PanelKernel<T> panel_kernel_of([[maybe_unused]] const Chip& chip) {
  using Memory = Staged<T, kPass, kWidth, kAdjusts, kIsTall>;
  // Nothing is compiled for more shared memory than AMD's chips have.
  if constexpr (kDeviceType == OARLOCK_CUDA || sizeof(Memory) <= 64 << 10) {
    if (static_cast<int>(sizeof(Memory)) <= chip.shared_bytes) {
      return {.function = attend_panels<T, kPass, kWidth, kAdjusts, kIsTall>,
              .shared_bytes = sizeof(Memory),
              .threads = kPanelWarps * chip.warp,
              .rows = Memory::kRows};
    }
  }
  return {};
}

template <class T, Pass kPass, int kWidth>
PanelKernel<T> panel_kernel_of([[maybe_unused]] const Job<T>& job, bool adjusts, const Chip& chip) {
  if constexpr (kDeviceType == OARLOCK_CUDA && kIsHalf<T> && kPass == Pass::kForward &&
                kWidth <= 128) {
    // With indices, more queries in a panel would mostly add keys that the others did not choose.
    const bool fills_it = job.row_count > kMaskRows && !job.has_indices;
    if (chip.has_matrix_unit && job.rounds && fills_it && !adjusts) {
      return panel_kernel_of<T, kPass, kWidth, false, true>(chip);
    }
  }
  return adjusts ? panel_kernel_of<T, kPass, kWidth, true, false>(chip)
                 : panel_kernel_of<T, kPass, kWidth, false, false>(chip);
}

/// It has no function where the heads are too wide for the registers or for shared memory.
template <Pass kPass, class T>
PanelKernel<T> panel_kernel_for(const Job<T>& job, const Chip& chip) {
  const int width = job.widest();
  const bool adjusts = job.adjustments.are_on || (kIsHalf<T> && job.binary_scale == 0);
  if constexpr (kIsHalf<T>) {
    if (chip.has_warpgroups) {
      // They count tasks in 32 bits.
      const bool is_too_many = job.batches * job.heads * job.row_count > INT32_MAX / 2;
      return is_too_many ? PanelKernel<T>() : warpgroup_kernel_for<T, kPass>(job, adjusts);
    }
  }
  if (width <= 64) return panel_kernel_of<T, kPass, 64>(job, adjusts, chip);
  if constexpr (sizeof(T) < sizeof(double)) {
    if (width <= 128) return panel_kernel_of<T, kPass, 128>(job, adjusts, chip);
  }
  if constexpr (kIsHalf<T>) {
    if (width <= 256 && chip.has_matrix_unit) {
      return panel_kernel_of<T, kPass, 256>(job, adjusts, chip);
    }
  }
  return {};
}

/// The copies whose columns fit in the cache together.
template <class T>
uint32_t bundle_for(const Job<T>& job, int64_t columns) {
  constexpr int64_t kCacheBytes = 32 << 20;
  const int64_t bytes =
      columns * (job.columns[0].width + job.columns[1].width) * int64_t{sizeof(T)};
  const int64_t heads = larger<int64_t>(kCacheBytes / larger<int64_t>(bytes, 1), 1);
  return static_cast<uint32_t>(smaller(heads * job.columns[0].group, job.copies));
}

template <class T>
void run_panels(const Call& call, Job<T>& job, const PanelKernel<T>& kernel, int64_t columns) {
  const int64_t tasks = job.plan.panel_tasks.size * job.copies;
  if (tasks == 0) return;
  job.spoiled = call.room<uint32_t>(tasks + 1);
  job.taken_tasks = job.spoiled + tasks;
  job.bundle = bundle_for(job, columns);
  call.fill(job.spoiled, 0, (tasks + 1) * int64_t{sizeof(uint32_t)});
  const int64_t blocks =
      kernel.goes > 0 ? smaller<int64_t>(tasks * kernel.goes, call.chip().processors) : tasks;
  call.launch(kernel.function, {blocks, kernel.threads, kernel.shared_bytes}, job);
}

template <Pass kPass, class T>
void add_plan(const Call& call, Planner& planner, Job<T>& job) {
  job.plan = planner.plan({.rows_are_keys = kPass == Pass::kKeys,
                           .panel_height = panel_kernel_for<kPass>(job, call.chip()).rows,
                           .joined = job.joined,
                           .copies = job.copies});
}

template <Pass kPass, class T>
bool suits_lean_rows(const Job<T>& job) {
  return job.rows[0].is_packed && (kPass == Pass::kForward || job.rows[1].is_packed) &&
         job.columns[0].is_packed && job.columns[1].is_packed && job.widest() <= kWarpWidth &&
         !job.adjustments.are_on && job.plan.entry_columns == 1 && job.ranges.data == nullptr;
}

/// The job has its plan.
template <Pass kPass, class T>
void run_pass(const Call& call, Job<T> job) {
  using Sum = SumOf<T>;
  const Chip chip = call.chip();
  const PlanView& plan = job.plan;
  if (const int64_t partials = plan.partials * job.copies; partials > 0) {
    const auto [tallies, first, second] = call.rooms<Tally<Sum>, Sum, Sum>(
        {kPass == Pass::kForward ? partials : 0, partials * job.results[0].width,
         partials * job.results[1].width});
    job.partial_tallies = tallies;
    job.results[0].partial = first;
    job.results[1].partial = second;
  }
  run_panels(call, job, panel_kernel_for<kPass>(job, chip),
             call.input(kPass == Pass::kKeys ? "q" : "k").shape(2));
  job.team_bits = team_bits_for(job.widest());
  const auto warp_for_each = [&](int64_t items) {
    return Grid{ceil_div(items * job.copies, kRowThreads / chip.warp), kRowThreads};
  };
  if (suits_lean_rows<kPass>(job)) {
    call.launch(attend_packed_rows<T, kPass>, warp_for_each(warps_for_rows(job, chip.warp)), job);
    job.plan.row_tasks.size = 0;
  }
  call.launch(attend_rows<T, kPass>, warp_for_each(row_items_of(job, chip.warp)), job);
  call.launch(join_pieces<T, kPass == Pass::kForward>,
              {plan.split_rows.size * job.copies, kJoinThreads, kJoinThreads * sizeof(Quad<Sum>)},
              job);
}

}  // namespace oarlock::gpu::attention
