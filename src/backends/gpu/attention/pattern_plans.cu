// A pattern's plans, which the host makes and the device keeps.
#include <span>
#include <vector>

#include "backends/gpu/attention/planner.h"

namespace oarlock::gpu::attention {
namespace {

enum Kind : int32_t { kRuns, kPairsBefore, kFirstPlan };

int64_t size_from_end(const OarlockArgument& pattern, int place) {
  return pattern.ndim >= place ? pattern.shape[pattern.ndim - place] : 1;
}

/// Only while something is being kept for it.
PatternRuns runs_of_pattern(const Call& call) {
  const OarlockArgument& pattern = call.raw_input("pattern");
  const auto* offsets = static_cast<const int64_t*>(pattern.parts[0].data);
  const auto* runs = static_cast<const KeyRun*>(pattern.parts[1].data);
  return {.heads = heads_of_pattern(call).count(),
          .queries = size_from_end(pattern, 2),
          .keys = size_from_end(pattern, 1),
          .offsets = {offsets, offsets + pattern.parts[0].shape[0]},
          .runs = {runs, runs + pattern.parts[1].shape[0]}};
}

template <class Item>
List<Item> upload(const Call& lasting, const std::vector<Item>& items) {
  Item* own = lasting.room<Item>(std::ssize(items));
  lasting.upload(own, items.data(), std::ssize(items) * int64_t{sizeof(Item)});
  return {own, std::ssize(items)};
}

PlanView upload_plan(const Call& lasting, const Plan& plan) {
  return {.panel_tasks = upload(lasting, plan.panel_tasks),
          .row_tasks = upload(lasting, plan.row_tasks),
          .panel_rows = upload(lasting, plan.panel_rows),
          .stretches = upload(lasting, plan.stretches),
          .panel_columns = upload(lasting, plan.panel_columns),
          .masks = upload(lasting, plan.masks),
          .row_columns = upload(lasting, plan.row_columns),
          .split_rows = upload(lasting, plan.split_rows),
          .partials = plan.partials,
          .panel_height = plan.panel_height};
}

}  // namespace

PlanHeads heads_of_pattern(const Call& call) {
  const OarlockArgument& pattern = call.raw_input("pattern");
  return {size_from_end(pattern, 4), size_from_end(pattern, 3)};
}

PlanView plan_pattern(const Call& call, const PlanRequest& request) {
  const auto make = [&](const Call& lasting) {
    PatternRuns pattern = runs_of_pattern(call);
    if (request.joined > 1) pattern = repeated(pattern, request.joined);
    return upload_plan(lasting, make_plan(pattern, request.rows_are_keys, request.panel_height));
  };
  const int32_t variant = request.joined * 3 + request.panel_height / kMaskRows;
  return call.kept("pattern", kFirstPlan + variant * 2 + (request.rows_are_keys ? 1 : 0), make);
}

Places places_of_pattern(const Call& call, bool has_bias) {
  Places places = call.kept("pattern", kRuns, [](const Call& lasting) {
    const PatternRuns pattern = runs_of_pattern(lasting);
    return Places{upload(lasting, pattern.offsets).data, upload(lasting, pattern.runs).data,
                  nullptr};
  });
  if (!has_bias) return places;
  places.pairs_before = call.kept("pattern", kPairsBefore, [](const Call& lasting) {
    return upload(lasting, pairs_before_runs(runs_of_pattern(lasting))).data;
  });
  return places;
}

}  // namespace oarlock::gpu::attention
