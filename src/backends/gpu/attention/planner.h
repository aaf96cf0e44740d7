// Where a call's plans come from. No way of making one waits for the call's stream.
//
//   pairs given by     planned              in
//   a pattern          once, on the host    pattern_plans.cu
//   key_range          on the device        range_plans.cu, which also narrows a pattern's plan
//   indices            on the device        chosen_plans.cu
#pragma once

#include "backends/gpu/attention/pairs.h"
#include "backends/gpu/call.h"

namespace oarlock::gpu::attention {

struct PlanRequest {
  bool rows_are_keys;
  /// 0 where no kernel takes panels.
  int32_t panel_height;
  /// The heads of q that count as one, with all their queries.
  int32_t joined;
  /// How many times each task is done.
  int64_t copies;
};

/// The batch items and the heads that have pairs of their own.
struct PlanHeads {
  [[nodiscard]] OARLOCK_ANYWHERE int64_t count() const { return batches * heads; }

  int64_t batches;
  int64_t heads;
};

class Planner {
 public:
  Planner(const Call& call, bool has_indices);

  [[nodiscard]] PlanHeads heads() const { return heads_; }
  [[nodiscard]] bool has_indices() const { return has_indices_; }
  /// The ranges that the kernels must test. Null where the plans say it all.
  [[nodiscard]] Ranges ranges() const;

  [[nodiscard]] PlanView plan(const PlanRequest& request);

  // These two follow a plan whose rows are queries.

  /// The pairs, for reading a query at a time.
  [[nodiscard]] Pairs pairs() const;
  /// Fills the rows of an output with NaN, for the queries that have an index past the last block.
  void spoil_bad_rows(const char* output, const char* other_output = nullptr) const;

 private:
  const Call& call_;
  bool has_indices_;
  Ranges ranges_{};
  PlanHeads heads_{1, 1};
  ChosenLists chosen_{};
};

// What the Planner chooses among.

PlanHeads heads_of_pattern(const Call& call);
PlanView plan_pattern(const Call& call, const PlanRequest& request);
Places places_of_pattern(const Call& call, bool has_bias);

Ranges read_ranges(const Call& call, bool is_causal);
PlanView plan_ranges(const Call& call, const PlanRequest& request, Ranges ranges);
PlanView narrowed_plan(const Call& call, const PlanRequest& request, Ranges ranges, PlanHeads heads,
                       const PlanView& plan);

PlanView plan_chosen_keys(const Call& call, const PlanRequest& request, Ranges ranges,
                          PlanHeads heads, ChosenLists& lists);
PlanView plan_choosing_queries(const Call& call, const PlanRequest& request, Ranges ranges,
                               PlanHeads heads);

}  // namespace oarlock::gpu::attention
