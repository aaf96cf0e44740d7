// The union or the intersection of two patterns, written by a plan.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arithmetic.h"
#include "backends/gpu/elementwise/arrays.h"
#include "backends/gpu/elementwise/merge_plan.h"

namespace oarlock::gpu::elementwise {

/// The entries of a tile that give the result one, counted from 1. An operand without one has 0.
struct alignas(4) Origin {
  uint16_t a;
  uint16_t b;
};

/// A sparse array's indices and values, and the entry where a tile starts.
template <class T, class Index>
struct Entries {
  [[nodiscard]] OARLOCK_DEVICE Entries from(int64_t entry) const {
    return {indices, values, static_cast<Index>(entry)};
  }

  Index* indices;
  T* values;
  Index first = 0;
};

/// The bits below the lowest that is set.
OARLOCK_DEVICE uint32_t steps_before_first(uint32_t steps) {
  return (steps - 1) & ~steps;
}

OARLOCK_DEVICE void list_origins(const Leg& leg, uint32_t results, Origin* origins) {
  OARLOCK_ROLLED
  for (Origin* next = origins + leg.results_before; results != 0; results &= results - 1) {
    const uint32_t before = steps_before_first(results);
    const auto place = [&](uint32_t takes, int first) {
      const bool is_taken = (takes & (before + 1)) != 0;
      return static_cast<uint16_t>(is_taken ? first + 1 + count_bits(takes & before) : 0);
    };
    *next++ = {place(leg.takes_a, leg.a_before), place(leg.takes_b, leg.b_before)};
  }
}

/// `ends` and `first_result` are those of the leg's tile.
template <class Index>
OARLOCK_DEVICE void write_line_ends(const Leg& leg, uint32_t results, Index* ends,
                                    int64_t first_result) {
  int line = thread_index() * kLegWeight + leg.extra_weight - leg.a_before - leg.b_before;
  uint32_t steps = ((1U << leg.steps) - 1) & ~(leg.takes_a | leg.takes_b);
  OARLOCK_ROLLED
  for (; steps != 0; steps &= steps - 1) {
    const int result = leg.results_before + count_bits(results & steps_before_first(steps));
    ends[line++] = static_cast<Index>(first_result + result);
  }
}

/// Neighbouring threads write neighbouring entries, and so read neighbouring ones too.
template <class T, class Index>
OARLOCK_DEVICE void write_entries(Operation operation, bool has_values, const Origin* origins,
                                  int count, const Entries<T, Index>& a, const Entries<T, Index>& b,
                                  const Entries<T, Index>& out) {
  constexpr int kAtOnce = Pack<T>::kCount;
  OARLOCK_ROLLED
  for (int first = thread_index(); first < count; first += kAtOnce * kLegsPerTile) {
    Index indices[kAtOnce];
    T x[kAtOnce] = {};
    T y[kAtOnce] = {};
    OARLOCK_UNROLL
    for (int item = 0; item < kAtOnce; ++item) {
      const Origin origin = origins[smaller(first + item * kLegsPerTile, count - 1)];
      const Index in_a = a.first - 1 + origin.a;
      const Index in_b = b.first - 1 + origin.b;
      indices[item] = origin.a != 0 ? a.indices[in_a] : b.indices[in_b];
      if (has_values && origin.a != 0) x[item] = a.values[in_a];
      if (has_values && origin.b != 0) y[item] = b.values[in_b];
    }
    Index* own_indices = out.indices + (out.first + first);
    T* own_values = out.values + (out.first + first);
    OARLOCK_UNROLL
    for (int item = 0; item < kAtOnce; ++item) {
      const int place = item * kLegsPerTile;
      const T value = add_or_multiply(operation, x[item], y[item]);
      if (first + place < count) own_indices[place] = indices[item];
      if (first + place < count && has_values) own_values[place] = value;
    }
  }
}

template <class T, class Index>
__global__ void write_merged(Operation operation, MergePlan plan, bool has_values,
                             Entries<T, Index> a, Entries<T, Index> b, Index* offsets,
                             Entries<T, Index> out) {
  auto* origins = shared_memory<Origin>();
  OARLOCK_ROLLED
  for (const int64_t tile : items_of_block(plan.tiles)) {
    const Cut<int64_t> cut = plan.cuts[tile];
    const int64_t first = plan.results[tile];
    const auto count = static_cast<int>(plan.results[tile + 1] - first);
    const Leg leg = plan.legs[tile * kLegsPerTile + thread_index()];
    if (tile == 0 && thread_index() == 0) offsets[0] = 0;
    write_line_ends(leg, plan.results_of(leg), offsets + cut.line + 1, first);
    list_origins(leg, plan.results_of(leg), origins);
    __syncthreads();
    write_entries(operation, has_values, origins, count, a.from(cut.a), b.from(cut.b),
                  out.from(first));
    __syncthreads();
  }
}

/// The operands' lines have the target's sizes. A row-sparse target's values are left unwritten.
/// It waits for the number of entries.
inline Array merge(const Call& call, Operation operation, const Array& a, const Array& b,
                   Target target) {
  Lines first = widened_if(call, b.lines.is_wide(), a.lines);
  Lines second = widened_if(call, a.lines.is_wide(), b.lines);
  const MergePlan plan = plan_merge(call, operation != Operation::kMultiply, first, second);
  target.is_wide = target.is_wide || first.is_wide();
  Array out = target.allocate(call, scan_for_total(call, plan.results, plan.tiles));
  first = widened_if(call, out.lines.is_wide(), first);
  second = widened_if(call, out.lines.is_wide(), second);
  const bool has_values = target.storage != Storage::kRowSparse;
  const Grid grid{plan.tiles, kLegsPerTile, kTileWeight * sizeof(Origin)};
  const auto launch = [&]<class T, class Index>(T, Index) {
    const auto entries = [&](const Lines& lines, void* values) {
      return Entries<T, Index>{lines.indices.as<Index>(), static_cast<T*>(values)};
    };
    call.launch(write_merged<T, Index>, grid, operation, plan, has_values, entries(first, a.data()),
                entries(second, b.data()), out.lines.offsets.as<Index>(),
                entries(out.lines, out.data()));
  };
  visit_type(call.dtype(), [&](auto value) {
    out.lines.is_wide() ? launch(value, int64_t{}) : launch(value, int32_t{});
  });
  return out;
}

}  // namespace oarlock::gpu::elementwise
