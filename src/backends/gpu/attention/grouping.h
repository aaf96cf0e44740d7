// The tasks of a plan that the device makes. The host cannot see the pairs, so it settles which
// rows each task has from the shapes alone, and the device fills in the columns.
#pragma once

#include "backends/gpu/attention/planner.h"

namespace oarlock::gpu::attention {

/// Neighbouring queries, or keys, are a group that has its columns in common. The group's rows are
/// cut into owners, which are panels or else single rows, and each owner's columns into pieces.
struct Grouping {
  [[nodiscard]] OARLOCK_ANYWHERE int32_t height() const { return larger(panel_height, 1); }
  [[nodiscard]] OARLOCK_ANYWHERE int64_t groups() const { return ceil_div(length, span); }
  [[nodiscard]] OARLOCK_ANYWHERE int64_t rows_in_group() const {
    return smaller<int64_t>(span, length) * joined;
  }
  [[nodiscard]] OARLOCK_ANYWHERE int64_t owners_in_group() const {
    return ceil_div(rows_in_group(), height());
  }
  /// These two are for each head.
  [[nodiscard]] OARLOCK_ANYWHERE int64_t owners() const { return groups() * owners_in_group(); }
  [[nodiscard]] OARLOCK_ANYWHERE int64_t rows() const { return length * joined; }
  /// The most that an owner has.
  [[nodiscard]] OARLOCK_ANYWHERE int32_t tallest() const {
    return static_cast<int32_t>(smaller<int64_t>(rows_in_group(), height()));
  }

  /// -1 for none. A query's joined heads come together, so the rows that are there come first.
  [[nodiscard]] OARLOCK_DEVICE int32_t row_at(int64_t owner, int bit) const {
    const int64_t place = owner % owners_in_group() * height() + bit;
    const int64_t index = owner / owners_in_group() * span + place / joined;
    if (place >= rows_in_group() || index >= length) return -1;
    return static_cast<int32_t>(place % joined * length + index);
  }

  /// Some of `count` columns, in whole chunks.
  [[nodiscard]] OARLOCK_DEVICE Range piece_of(int32_t count, int piece) const {
    const int64_t each = ceil_div<int64_t>(count, int64_t{pieces} * kMaxPanelRows) * kMaxPanelRows;
    return {at_most(count, piece * each), at_most(count, (piece + 1) * each)};
  }

  /// Of the queries, or of the keys.
  int64_t length;
  /// How many of those a group has.
  int32_t span;
  int32_t joined;
  /// 0 where owners are single rows.
  int32_t panel_height;
  int32_t pieces;
  /// Under a causal mask, the last queries and the first keys have the most work.
  bool starts_from_last;
};

/// A group is as many `members` as fit in a panel, or else one. No owner has more than
/// `most_columns`.
inline Grouping grouping_for(const Call& call, const PlanRequest& request, int64_t heads,
                             int32_t member, int64_t most_columns) {
  const int32_t members = request.panel_height / request.joined / member;
  Grouping own{.length = call.input(request.rows_are_keys ? "k" : "q").shape(2),
               .span = larger(members, 1) * member,
               .joined = request.joined,
               .panel_height = request.panel_height,
               .pieces = 1,
               .starts_from_last = !request.rows_are_keys};
  constexpr int64_t kLeastColumns = 256;
  constexpr int64_t kRowsOfProcessor = 32;
  const int64_t room = call.chip().processors * (own.panel_height > 0 ? 1 : kRowsOfProcessor);
  const int64_t tasks = heads * own.owners() * request.copies;
  if (tasks > 0 && tasks < room) {
    own.pieces = static_cast<int32_t>(
        larger<int64_t>(smaller(2 * room / tasks, most_columns / kLeastColumns), 1));
  }
  return own;
}

/// The parts of a plan that follow from a Grouping.
struct TaskWriter {
  [[nodiscard]] static TaskWriter make(const Call& call, const Grouping& grouping, int64_t heads) {
    const int64_t owners = heads * grouping.owners();
    const auto [tasks, panel_rows, split_rows] = call.rooms<Task, int32_t, SplitRow>(
        {owners * grouping.pieces, grouping.owners() * grouping.panel_height,
         grouping.pieces > 1 ? heads * grouping.rows() : 0});
    return {grouping, heads, tasks, panel_rows, split_rows};
  }

  /// It lacks its columns.
  [[nodiscard]] PlanView plan() const {
    const int64_t count = heads * grouping.owners() * grouping.pieces;
    PlanView own{};
    (grouping.panel_height > 0 ? own.panel_tasks : own.row_tasks) = {tasks, count};
    own.panel_rows = {panel_rows, grouping.owners() * grouping.panel_height};
    own.panel_height = grouping.panel_height;
    if (grouping.pieces > 1) {
      own.split_rows = {split_rows, heads * grouping.rows()};
      own.partials = count * grouping.tallest();
    }
    return own;
  }

  /// By a whole warp. `fill(task, piece, place)` gives the task at that place its columns.
  template <class Fill>
  OARLOCK_DEVICE void write(int64_t head, int64_t owner, Fill fill) const {
    const int64_t owners = grouping.owners();
    const int32_t pieces = grouping.pieces;
    const int64_t first =
        (head * owners + (grouping.starts_from_last ? owners - 1 - owner : owner)) * pieces;
    for (int piece = lane_index(); piece < pieces; piece += kWarp) {
      Task task{};
      task.first_partial = pieces > 1 ? (first + piece) * grouping.tallest() : -1;
      task.owner = grouping.panel_height > 0 ? owner : grouping.row_at(owner, 0);
      task.head = static_cast<int32_t>(head);
      fill(task, piece, first + piece);
      tasks[first + piece] = task;
    }
    if (head > 0 && pieces == 1) return;
    for (int bit = lane_index(); bit < grouping.height(); bit += kWarp) {
      const int32_t row = grouping.row_at(owner, bit);
      if (head == 0 && grouping.panel_height > 0) panel_rows[owner * grouping.height() + bit] = row;
      if (row < 0 || pieces == 1) continue;
      split_rows[head * grouping.rows() + row] = {first * grouping.tallest() + bit,
                                                  grouping.tallest(), pieces,
                                                  static_cast<int32_t>(head), row};
    }
  }

  Grouping grouping;
  int64_t heads;
  Task* tasks;
  /// All the heads share them.
  int32_t* panel_rows;
  SplitRow* split_rows;
};

inline constexpr int kPlanningThreads = 128;

inline Grid warps_for(const Call& call, int64_t items) {
  return {ceil_div(items, kPlanningThreads / call.chip().warp), kPlanningThreads};
}

}  // namespace oarlock::gpu::attention
