// The union or the intersection of two patterns, written by a plan.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arithmetic.h"
#include "backends/gpu/elementwise/arrays.h"
#include "backends/gpu/elementwise/merge_plan.h"

namespace oarlock::gpu::elementwise {

inline constexpr int kMergeThreads = 256;
inline constexpr int kThreadsPerLeg = 32;

/// The indices and values of a sparse array, from some entry on.
template <class T, class Index>
struct Entries {
  [[nodiscard]] OARLOCK_DEVICE Entries from(int64_t entry) const {
    return {indices + entry, values == nullptr ? nullptr : values + entry};
  }

  Index* indices;
  T* values;
};

/// What one step of the path writes.
template <class T, class Index>
struct MergeStep {
  static constexpr int kNone = -1;

  /// The entry that it gives the result, or else the next one.
  int result;
  bool has_result;
  /// The line that it ends, or kNone.
  int ended_line;
  Index index;
  T x;
  T y;
};

/// A thread takes one step, so neighbours read and write neighbouring entries.
template <class T, class Index>
OARLOCK_DEVICE MergeStep<T, Index> read_step(const MergePlan& plan, const Leg* legs, int number,
                                             const Entries<T, Index>& a,
                                             const Entries<T, Index>& b) {
  const Leg leg = legs[number];
  const int own = thread_index() % kThreadsPerLeg;
  const uint32_t bit = 1U << own;
  const int a_taken = count_bits(leg.takes_a & (bit - 1));
  const int b_taken = count_bits(leg.takes_b & (bit - 1));
  const int twins = count_bits(leg.takes_a & leg.takes_b & (bit - 1));
  const int in_a = leg.a_before + a_taken;
  const int in_b = leg.b_before + b_taken;
  const bool takes_a = (leg.takes_a & bit) != 0;
  const bool takes_b = (leg.takes_b & bit) != 0;
  const int weight = number * kLegWeight + leg.extra_weight + own + twins;

  MergeStep<T, Index> step{};
  step.result = leg.results_before + (plan.is_union ? a_taken + b_taken - twins : twins);
  step.has_result = (plan.results_of(leg) & bit) != 0;
  step.ended_line = own < leg.steps && !takes_a && !takes_b ? weight - in_a - in_b : step.kNone;
  if (step.has_result) step.index = *(takes_a ? a.indices + in_a : b.indices + in_b);
  if (step.has_result && takes_a && a.values != nullptr) step.x = a.values[in_a];
  if (step.has_result && takes_b && b.values != nullptr) step.y = b.values[in_b];
  return step;
}

template <class T, class Index>
__global__ void write_merged(Operation operation, MergePlan plan, Entries<T, Index> all_a,
                             Entries<T, Index> all_b, Index* offsets, Entries<T, Index> all_out) {
  // So many steps of a thread are loading at once.
  constexpr int kAtOnce = 4;
  constexpr int kLegsAbreast = kMergeThreads / kThreadsPerLeg;
  Leg* legs = shared_memory<Leg>();
  for (const int64_t tile : items_of_block(plan.tiles)) {
    const Cut<int64_t> cut = plan.cuts[tile];
    const int64_t first_result = plan.results[tile];
    if (thread_index() < kLegsPerTile) {
      legs[thread_index()] = plan.legs[tile * kLegsPerTile + thread_index()];
    }
    if (tile == 0 && thread_index() == 0) offsets[0] = 0;
    __syncthreads();
    const Entries<T, Index> a = all_a.from(cut.a);
    const Entries<T, Index> b = all_b.from(cut.b);
    const Entries<T, Index> out = all_out.from(first_result);
    Index* ends = offsets + cut.line + 1;
    for (int first = thread_index() / kThreadsPerLeg * kAtOnce; first < kLegsPerTile;
         first += kLegsAbreast * kAtOnce) {
      MergeStep<T, Index> steps[kAtOnce];
      OARLOCK_UNROLL
      for (int item = 0; item < kAtOnce; ++item) {
        steps[item] = read_step(plan, legs, first + item, a, b);
      }
      OARLOCK_UNROLL
      for (const MergeStep<T, Index>& step : steps) {
        if (step.ended_line != step.kNone) {
          ends[step.ended_line] = static_cast<Index>(first_result + step.result);
        }
        if (!step.has_result) continue;
        out.indices[step.result] = step.index;
        if (out.values != nullptr) {
          out.values[step.result] = add_or_multiply(operation, step.x, step.y);
        }
      }
    }
    __syncthreads();
  }
}

/// Lines of one shape, and their values. It waits for the number of the result's entries.
/// A row-sparse target gets only its lines.
inline Array merge(const Job& job, Operation operation, const Array& a, const Array& b,
                   const Target& target) {
  Lines first = widened_if(job, b.lines.is_wide(), a.lines);
  Lines second = widened_if(job, a.lines.is_wide(), b.lines);
  const MergePlan plan = plan_merge(job, operation != Operation::kMultiply, first, second);
  Target wide_enough = target;
  wide_enough.is_wide = target.is_wide || first.is_wide();
  Array out = wide_enough.allocate(job, scan_for_total(job, plan.results, plan.tiles));
  first = widened_if(job, out.lines.is_wide(), first);
  second = widened_if(job, out.lines.is_wide(), second);
  const bool has_values = target.storage != Storage::kRowSparse;
  const Grid grid{plan.tiles, kMergeThreads, kLegsPerTile * sizeof(Leg)};
  const auto launch = [&]<class T, class Index>(T, Index) {
    const auto entries = [&](const Lines& lines, void* values) {
      return Entries<T, Index>{lines.indices.as<Index>(),
                               has_values ? static_cast<T*>(values) : nullptr};
    };
    job.queue.launch(write_merged<T, Index>, grid, operation, plan, entries(first, a.data()),
                     entries(second, b.data()), out.lines.offsets.as<Index>(),
                     entries(out.lines, out.data()));
  };
  visit_type(job.dtype, [&](auto value) {
    out.lines.is_wide() ? launch(value, int64_t{}) : launch(value, int32_t{});
  });
  return out;
}

}  // namespace oarlock::gpu::elementwise
