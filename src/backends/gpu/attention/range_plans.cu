// Plans for key_range. A task takes the columns from its rows' first to their last, and the kernels
// test the ranges only where some row may lack a column.
#include "backends/gpu/attention/grouping.h"
#include "backends/gpu/attention/inputs.h"

namespace oarlock::gpu::attention {
namespace {

/// The columns that some of a task's rows may have, and those that they all have.
struct Bounds {
  OARLOCK_DEVICE void add(const Bounds& other) {
    hull = {smaller(hull.first, other.hull.first), larger(hull.end, other.hull.end)};
    common = common.within(other.common);
  }
  OARLOCK_DEVICE void add(Range row) { add({row.is_empty() ? Bounds().hull : row, row}); }

  [[nodiscard]] OARLOCK_DEVICE Bounds of_warp() const {
    return reduce_lanes(*this, 1, kWarp, [](Bounds one, Bounds other) {
      one.add(other);
      return one;
    });
  }

  Range hull{INT32_MAX, 0};
  Range common{0, INT32_MAX};
};

/// Keys look for their queries among bands of this many.
constexpr int32_t kBandQueries = 64;

struct BoundsFinder {
  /// By a whole warp, for the rows from `row_at(0)` on, of which some may be -1.
  template <class RowAt>
  [[nodiscard]] OARLOCK_DEVICE Bounds of_rows(int64_t batch, int height, RowAt row_at) const {
    Bounds own;
    for (int bit = lane_index(); bit < height; bit += kWarp) {
      const int32_t row = row_at(bit);
      if (row < 0) continue;
      own.add(bands != nullptr ? Range{row, row + 1} : ranges.of(batch, row % ranges.queries));
    }
    own = own.of_warp();
    return bands != nullptr ? of_keys(batch, own.hull) : own;
  }

  [[nodiscard]] OARLOCK_DEVICE Bounds of_keys(int64_t batch, Range keys) const {
    const int64_t count = ceil_div(ranges.queries, kBandQueries);
    Bounds meeting;
    Bounds covering;
    int32_t covered = 0;
    for (int64_t place = lane_index(); place < count; place += kWarp) {
      const Bounds band = bands[(ranges.batches > 1 ? batch * count : 0) + place];
      if (band.hull.within(keys).is_empty()) continue;
      const Range queries{static_cast<int32_t>(place * kBandQueries),
                          at_most(INT32_MAX, smaller((place + 1) * kBandQueries, ranges.queries))};
      meeting.add(queries);
      if (!band.common.covers(keys)) continue;
      covering.add(queries);
      covered += queries.end - queries.first;
    }
    const Range common = covering.of_warp().hull;
    const bool has_no_gap = sum_lanes(covered) == common.end - common.first;
    return {meeting.of_warp().hull, has_no_gap ? common : Range{0, 0}};
  }

  Ranges ranges;
  /// Null where rows are queries.
  const Bounds* bands;
};

BoundsFinder finder_for(const Call& call, const PlanRequest& request, Ranges ranges) {
  if (!request.rows_are_keys) return {ranges, nullptr};
  const int64_t count = ceil_div(ranges.queries, kBandQueries);
  auto* bands = call.room<Bounds>(ranges.batches * count);
  call.for_each(ranges.batches * count, [=] __device__(int64_t band) {
    const int64_t first = band % count * kBandQueries;
    Bounds own;
    for (int64_t query = first; query < smaller(first + kBandQueries, ranges.queries); ++query) {
      own.add(ranges.of(band / count, query));
    }
    bands[band] = own;
  });
  return {ranges, bands};
}

constexpr int kStretchesOfTask = 2;

/// The chunks that all rows have come first, then those before them, and the rest is one entry of
/// the list.
OARLOCK_DEVICE void fill_from_bounds(Task& task, Bounds bounds, int32_t unit, Stretch* stretches,
                                     int32_t& entry) {
  const Range hull = bounds.hull;
  const Range common = bounds.common.within(hull);
  int32_t before = 0;
  if (!common.is_empty()) {
    const int64_t first = ceil_div<int64_t>(common.first - hull.first, unit) * unit;
    task.in_range = static_cast<int32_t>(larger<int64_t>(common.end - hull.first - first, 0));
    task.in_range -= task.in_range % unit;
    if (task.in_range > 0) before = static_cast<int32_t>(first);
  } else {
    task.in_range = 0;
  }
  if (task.in_range > 0) stretches[task.stretches++] = {hull.first + before, task.in_range, 1};
  if (before > 0) stretches[task.stretches++] = {hull.first, before, 1};
  task.columns = hull.end - hull.first;
  task.listed = task.columns - before - task.in_range;
  entry = hull.end - task.listed;
}

__global__ void __launch_bounds__(kPlanningThreads)
    write_range_tasks(const TaskWriter writer, const BoundsFinder finder, Stretch* stretches,
                      int32_t* entries) {
  const Grouping& grouping = writer.grouping;
  for (const int64_t item : items_of_warp(writer.heads * grouping.owners())) {
    const int64_t batch = item / grouping.owners();
    const int64_t owner = item % grouping.owners();
    Bounds bounds = finder.of_rows(batch, grouping.height(),
                                   [&](int bit) { return grouping.row_at(owner, bit); });
    if (bounds.hull.is_empty()) bounds.hull = {0, 0};
    writer.write(batch, owner, [&](Task& task, int piece, int64_t place) {
      const int32_t first = bounds.hull.first;
      const Range own = grouping.piece_of(bounds.hull.end - first, piece);
      task.first_stretch = place * kStretchesOfTask;
      task.first_listed = place;
      fill_from_bounds(task, {{first + own.first, first + own.end}, bounds.common},
                       stretch_unit(grouping.panel_height), stretches + task.first_stretch,
                       entries[place]);
    });
  }
}

/// A pattern's tasks, and room for each batch item's own.
struct Narrowing {
  PlanView plan;
  PlanHeads heads;
  int64_t batches;
  Task* panel_tasks;
  Task* row_tasks;
  Stretch* stretches;
};

/// By a whole warp.
OARLOCK_DEVICE void narrow_list(Task& task, const int32_t* columns, Range hull) {
  Bounds places;
  for (int place = lane_index(); place < task.listed; place += kWarp) {
    if (hull.holds(columns[task.first_listed + place])) places.add(Range{place, place + 1});
  }
  const Range kept = places.of_warp().hull;
  task.columns = task.listed = larger(kept.end - kept.first, 0);
  if (task.listed > 0) task.first_listed += kept.first;
}

OARLOCK_DEVICE void narrow_stretches(Task& task, const PlanView& plan, Bounds bounds, Stretch* to) {
  const Range hull = bounds.hull;
  const int32_t unit = stretch_unit(plan.panel_height);
  const int32_t given = task.stretches;
  task.stretches = task.in_range = 0;
  for (int32_t place = 0; place < given; ++place) {
    const Stretch whole = plan.stretches[task.first_stretch + place];
    const Range own{keys_below(whole, hull.first), keys_below(whole, hull.end)};
    if (own.is_empty()) continue;
    const int32_t first = own.first / unit * unit;
    const int32_t count = ceil_div(own.end - first, unit) * unit;
    const Stretch kept =
        to[task.stretches++] = {whole.start + first * whole.step, count, whole.step};
    if (task.in_range == task.columns - task.listed && kept.start >= bounds.common.first) {
      task.in_range += keys_below(kept, bounds.common.end);
    }
    task.columns += count;
  }
}

__global__ void __launch_bounds__(kPlanningThreads)
    narrow_tasks(const Narrowing in, const BoundsFinder finder) {
  const PlanView& plan = in.plan;
  const int64_t panels = plan.panel_tasks.size;
  const int64_t tasks = panels + plan.row_tasks.size;
  for (const int64_t item : items_of_warp(in.batches * tasks)) {
    const int64_t copy = item / tasks;
    const int64_t place = item % tasks;
    const bool is_panel = place < panels;
    Task task = is_panel ? plan.panel_tasks[place] : plan.row_tasks[place - panels];
    const int64_t batch = in.heads.batches > 1 ? task.head / in.heads.heads : copy;
    const auto row_at = [&](int bit) {
      return is_panel ? plan.panel_rows[task.owner * plan.panel_height + bit]
                      : static_cast<int32_t>(task.owner);
    };
    const Bounds bounds = finder.of_rows(batch, is_panel ? plan.panel_height : 1, row_at);
    narrow_list(task, (is_panel ? plan.panel_columns : plan.row_columns).data, bounds.hull);
    if (lane_index() != 0) continue;
    const int64_t first_stretch = copy * plan.stretches.size + task.first_stretch;
    narrow_stretches(task, plan, bounds, in.stretches + first_stretch);
    task.first_stretch = first_stretch;
    (is_panel ? in.panel_tasks[copy * panels + place]
              : in.row_tasks[copy * plan.row_tasks.size + place - panels]) = task;
  }
}

}  // namespace

Ranges read_ranges(const Call& call, bool is_causal) {
  const GivenRanges given = given_ranges_of(call, is_causal);
  const int64_t batches = given.strides[0] != 0 ? call.input("q").shape(0) : 1;
  auto* ranges = call.room<Range>(batches * given.queries);
  call.for_each(batches * given.queries, [=] __device__(int64_t place) {
    ranges[place] = given.of(place / given.queries, place % given.queries);
  });
  return {ranges, batches, given.queries};
}

PlanView plan_ranges(const Call& call, const PlanRequest& request, Ranges ranges) {
  const int64_t rows = call.input(request.rows_are_keys ? "k" : "q").shape(2) * request.joined;
  const int64_t columns = call.input(request.rows_are_keys ? "q" : "k").shape(2);
  PlanRequest own = request;
  if (!streams_long_rows(own.panel_height) && rows < least_pairs_per_column(own.panel_height)) {
    own.panel_height = 0;
  }
  const TaskWriter writer =
      TaskWriter::make(call, grouping_for(call, own, ranges.batches, 1, columns), ranges.batches);
  PlanView plan = writer.plan();
  const int64_t tasks = plan.panel_tasks.size + plan.row_tasks.size;
  const auto [stretches, entries] = call.rooms<Stretch, int32_t>({tasks * kStretchesOfTask, tasks});
  call.launch(write_range_tasks, warps_for(call, tasks / writer.grouping.pieces), writer,
              finder_for(call, request, ranges), stretches, entries);
  plan.stretches = {stretches, tasks * kStretchesOfTask};
  plan.panel_columns = plan.row_columns = {entries, tasks};
  plan.entry_columns = INT32_MAX;
  return plan;
}

PlanView narrowed_plan(const Call& call, const PlanRequest& request, Ranges ranges, PlanHeads heads,
                       const PlanView& plan) {
  const int64_t batches = heads.batches > 1 ? 1 : ranges.batches;
  const auto [panel_tasks, row_tasks, stretches] = call.rooms<Task, Task, Stretch>(
      {batches * plan.panel_tasks.size, batches * plan.row_tasks.size,
       batches * plan.stretches.size});
  call.launch(narrow_tasks,
              warps_for(call, batches * (plan.panel_tasks.size + plan.row_tasks.size)),
              Narrowing{plan, heads, batches, panel_tasks, row_tasks, stretches},
              finder_for(call, request, ranges));
  PlanView own = plan;
  own.panel_tasks.data = panel_tasks;
  own.row_tasks.data = row_tasks;
  own.stretches.data = stretches;
  own.has_tasks_for_each_item = batches > 1;
  return own;
}

}  // namespace oarlock::gpu::attention
