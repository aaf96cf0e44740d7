// A pattern as tasks for the GPU. Rows are queries and columns keys, or else the reverse.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/gpu/attention/intervals.h"
#include "ops/attention/any_device.h"

namespace oarlock::gpu::attention {

/// The rows that one word of a mask stands for.
inline constexpr int kMaskRows = 64;
inline constexpr int kMaxPanelRows = 128;

/// About what a panel's column costs, in pairs on the row path. The tallest panels have the
/// leanest kernels.
constexpr int64_t least_pairs_per_column(int32_t panel_height) {
  return panel_height == kMaxPanelRows ? 2 : 4;
}

/// Those read long intervals at the memory's speed, even for one row.
constexpr bool streams_long_rows(int32_t panel_height) {
  return panel_height == kMaxPanelRows;
}

/// Evenly spaced columns, which every row of a task has.
using Stretch = KeyRun;

/// A stretch has a multiple of this many columns.
OARLOCK_ON_ANY_DEVICE int32_t stretch_unit(int32_t panel_height) {
  return panel_height > kMaskRows ? panel_height : kMaskRows;
}

/// A panel or a single row, with all of its columns or, if that is too much work, some of them.
struct Task {
  int64_t first_stretch;
  /// An entry of the list.
  int64_t first_listed;
  /// Where its rows' unfinished sums go. Negative if it has all the columns.
  int64_t first_partial;
  /// The number of the panel, or the row.
  int64_t owner;
  int32_t stretches;
  /// In columns.
  int32_t listed;
  int32_t head;
  /// In the stretches and the list together.
  int32_t columns;
  /// The first entry's columns that an earlier piece has. With any, there are no stretches.
  int32_t skipped = 0;
  /// After this many columns, a row has only those that key_range or `causal` allow it.
  int32_t in_range = INT32_MAX;
};

/// A row that several tasks share.
struct SplitRow {
  int64_t first_partial;
  int32_t partial_step;
  int32_t pieces;
  int32_t head;
  int32_t row;
};

template <template <class...> class List>
struct PlanOf {
  List<Task> panel_tasks;
  List<Task> row_tasks;
  /// `panel_height` for each panel, filled up with -1.
  List<int32_t> panel_rows;
  List<Stretch> stretches;
  /// The lists of the panels' tasks, with the words of rows that have each entry. With no words,
  /// all rows have it.
  List<int32_t> panel_columns;
  List<uint64_t> masks;
  List<int32_t> row_columns;
  List<SplitRow> split_rows;
  int64_t partials = 0;
  /// 64 or 128, or 0 for no panels.
  int32_t panel_height = 0;
  /// An entry of a list is the first of this many neighbouring columns.
  int32_t entry_columns = 1;
  /// If so, the two lists of tasks go on past their sizes, with as many for each batch item.
  bool has_tasks_for_each_item = false;
};

using Plan = PlanOf<std::vector>;

/// A copy of what abi.h gives.
struct PatternRuns {
  int64_t heads;
  int64_t queries;
  int64_t keys;
  std::vector<int64_t> offsets;
  std::vector<KeyRun> runs;
};

/// For each run, the pairs before it in its head.
std::vector<int64_t> pairs_before_runs(const PatternRuns& pattern);

/// Each head's queries come again and again, `times` in all.
PatternRuns repeated(const PatternRuns& pattern, int64_t times);

Plan make_plan(const PatternRuns& pattern, bool rows_are_keys, int32_t panel_height);

}  // namespace oarlock::gpu::attention
