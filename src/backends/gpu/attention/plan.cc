#include "backends/gpu/attention/plan.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "core/pattern/runs.h"
#include "ops/attention/grid_order.h"
#include "ops/attention/row_sweep.h"

namespace oarlock::gpu::attention {
namespace {

// Shorter intervals than this are counted column by column, which spares scattered ones a sort.
constexpr int64_t kShortInterval = 4;
constexpr int64_t kLongInterval = 256;

/// When a task is cut: beyond `least` columns, if it is `times` the mean or a `share`th of all.
struct Limit {
  int64_t least;
  int64_t times;
  int64_t share;
  /// Tasks are sorted by their columns over this. Neighbours share columns in the cache, but rows
  /// that share a warp all take as long as the longest.
  int64_t grain;
};
constexpr Limit kPanelLimit{.least = 1024, .times = 4, .share = 64, .grain = 256};
constexpr Limit kRowLimit{.least = 256, .times = 8, .share = 1024, .grain = 4};
// With fewer, a piece would spend much of its time on writing its sums.
constexpr int64_t kLeastColumnsPerRow = 64;

using oarlock::attention::GridSteps;
using Sweep = oarlock::attention::RowSweep<kMaxPanelRows>;

/// Columns that the same rows have.
struct Shared {
  Interval places;
  Sweep::Rows rows;
};

class HeadPlanner {
 public:
  HeadPlanner(Plan& plan, const Intervals& intervals, int32_t head)
      : plan_(plan), intervals_(intervals), head_(head), height_(plan.panel_height) {}

  /// The rows go in that order, unless it is empty.
  void run(std::span<const int32_t> order) {
    const Axis& rows = intervals_.rows;
    const auto add = [&](int64_t place) {
      places_.push_back(place);
      if (std::ssize(places_) == stretch_unit(height_)) add_rows();
    };
    for (const int32_t row : order) {
      add(rows.place_of(row));
    }
    for (int64_t place = 0; order.empty() && place < rows.places(); ++place) {
      if (rows.index_at(place) >= 0) add(place);
    }
    if (!places_.empty()) add_rows();
  }

  std::vector<int32_t> in_strips(GridSteps grid) {
    if (height_ == 0 || intervals_.rows.length() <= height_) return {};
    const auto columns_of = [&](std::span<const int32_t> rows) {
      for (const int32_t row : rows) {
        places_.push_back(intervals_.rows.place_of(row));
      }
      const int64_t count = find_union();
      places_.clear();
      return count;
    };
    return order_in_strips(intervals_.rows.length(), grid, height_, height_, columns_of);
  }

 private:
  void add_rows() {
    if (height_ > 0 && share_columns()) {
      add_panel();
    } else {
      for (const int64_t place : places_) {
        add_row(place);
      }
    }
    places_.clear();
  }

  /// Whether the rows share enough to be a panel. If so, `shared_` is their union.
  bool share_columns() {
    int64_t pairs = 0;
    int64_t count = 0;
    for (const int64_t place : places_) {
      for (const Interval& interval : intervals_.of(place)) {
        pairs += interval.end - interval.first;
        ++count;
      }
    }
    if (pairs == 0) return false;
    const bool streams = streams_long_rows(height_) && pairs >= kLongInterval * count;
    const int64_t least = streams ? 1 : least_pairs_per_column(height_);
    if (pairs < kShortInterval * count && pairs < least * estimate_union(pairs)) return false;
    return pairs >= least * find_union();
  }

  /// Never too high, since columns that meet in the table count once.
  int64_t estimate_union(int64_t pairs) {
    const uint64_t size = std::bit_ceil(static_cast<uint64_t>(pairs) * 4);
    seen_.assign(size, false);
    int64_t count = 0;
    for (const int64_t place : places_) {
      for (const Interval& interval : intervals_.of(place)) {
        for (int64_t column = interval.first; column < interval.end; ++column) {
          auto is_seen = seen_[column & (size - 1)];
          count += is_seen ? 0 : 1;
          is_seen = true;
        }
      }
    }
    return count;
  }

  /// Gives its size.
  int64_t find_union() {
    for (int row = 0; const int64_t place : places_) {
      for (const Interval& interval : intervals_.of(place)) {
        sweep_.add_interval(row, interval.first, interval.end);
      }
      ++row;
    }
    shared_.clear();
    int64_t count = 0;
    sweep_.sweep([&](int64_t first, int64_t end, const Sweep::Rows& rows) {
      shared_.push_back({{first, end}, rows});
      count += end - first;
    });
    return count;
  }

  void add_panel() {
    Task task = start_task(std::ssize(plan_.panel_rows) / height_, plan_.panel_columns);
    for (const int64_t place : places_) {
      plan_.panel_rows.push_back(intervals_.rows.index_at(place));
    }
    plan_.panel_rows.resize((task.owner + 1) * height_, -1);
    for (const auto& [places, rows] : shared_) {
      const bool is_full = rows.count() == places_.size();
      add_columns(task, places, is_full, plan_.panel_columns);
      const int words = height_ / kMaskRows;
      while (plan_.masks.size() < plan_.panel_columns.size() * words) {
        const size_t first = plan_.masks.size() % words * kMaskRows;
        plan_.masks.push_back((rows >> first & Sweep::Rows(UINT64_MAX)).to_ullong());
      }
    }
    plan_.panel_tasks.push_back(task);
  }

  void add_row(int64_t place) {
    Task task = start_task(intervals_.rows.index_at(place), plan_.row_columns);
    for (const Interval& places : intervals_.of(place)) {
      add_columns(task, places, true, plan_.row_columns);
    }
    plan_.row_tasks.push_back(task);
  }

  [[nodiscard]] Task start_task(int64_t owner, const std::vector<int32_t>& list) const {
    return {.first_stretch = std::ssize(plan_.stretches),
            .first_listed = std::ssize(list),
            .first_partial = -1,
            .owner = owner,
            .stretches = 0,
            .listed = 0,
            .head = head_,
            .columns = 0};
  }

  void add_columns(Task& task, Interval places, bool is_full, std::vector<int32_t>& list) {
    const auto count = static_cast<int32_t>(places.end - places.first);
    const int32_t stretched = is_full ? count / stretch_unit(height_) * stretch_unit(height_) : 0;
    const int32_t first = intervals_.columns.index_at(places.first);
    const int32_t step = intervals_.columns.step();
    if (stretched > 0) {
      plan_.stretches.push_back({first, stretched, step});
      ++task.stretches;
    }
    for (int32_t place = stretched; place < count; ++place) {
      list.push_back(first + place * step);
    }
    task.listed += count - stretched;
    task.columns += count;
  }

  Plan& plan_;
  const Intervals& intervals_;
  int32_t head_;
  int32_t height_;
  /// Those of the rows that wait to be planned.
  std::vector<int64_t> places_;
  std::vector<bool> seen_;
  Sweep sweep_;
  std::vector<Shared> shared_;
};

/// Takes up to `most` columns from the front of `rest`, as a task of their own.
Task take_piece(Task& rest, int32_t most, std::vector<Stretch>& stretches) {
  Task piece = rest;
  piece.first_stretch = std::ssize(stretches);
  piece.stretches = piece.columns = 0;
  for (; rest.stretches > 0 && piece.columns < most; ++piece.stretches) {
    Stretch& left = stretches[rest.first_stretch];
    const Stretch front = take_front(left, std::min(left.count, most - piece.columns));
    if (left.count == 0) {
      ++rest.first_stretch;
      --rest.stretches;
    }
    piece.columns += front.count;
    stretches.push_back(front);
  }
  piece.listed = std::min(rest.listed, most - piece.columns);
  piece.columns += piece.listed;
  rest.first_listed += piece.listed;
  rest.listed -= piece.listed;
  rest.columns -= piece.columns;
  return piece;
}

/// Cuts the heavy tasks, and puts heavier ones first, so that all processors finish together.
void balance(Plan& plan, std::vector<Task>& tasks, Limit limit, int32_t rows) {
  if (tasks.empty()) return;
  int64_t total = 0;
  for (const Task& task : tasks) {
    total += task.columns;
  }
  const int64_t fair = std::min(total / std::ssize(tasks) * limit.times, total / limit.share);
  const int64_t unit = stretch_unit(plan.panel_height);
  for (Task rest : std::exchange(tasks, {})) {
    const auto is_row = [](int32_t row) { return row >= 0; };
    const int64_t height =
        rows > 1
            ? std::ranges::count_if(std::span(&plan.panel_rows[rest.owner * rows], rows), is_row)
            : 1;
    const int64_t most = std::max({limit.least, height * kLeastColumnsPerRow, fair});
    if (rest.columns <= most) {
      tasks.push_back(rest);
      continue;
    }
    const int64_t units = (rest.columns - 1) / ((rest.columns - 1) / most + 1) / unit + 1;
    SplitRow split{plan.partials, rows, 0, rest.head, static_cast<int32_t>(rest.owner)};
    for (; rest.columns > 0; ++split.pieces, plan.partials += rows) {
      tasks.push_back(take_piece(rest, static_cast<int32_t>(units * unit), plan.stretches));
      tasks.back().first_partial = plan.partials;
    }
    for (int32_t row = 0; row < rows; ++row, ++split.first_partial) {
      if (rows > 1) split.row = plan.panel_rows[rest.owner * rows + row];
      if (split.row >= 0) plan.split_rows.push_back(split);
    }
  }
  const auto weight = [&](const Task& task) {
    return (task.columns - 1 + limit.grain) / limit.grain;
  };
  std::ranges::stable_sort(tasks, std::greater(), weight);
}

}  // namespace

std::vector<int64_t> pairs_before_runs(const PatternRuns& pattern) {
  std::vector<int64_t> pairs(pattern.runs.size());
  for (int64_t head = 0; head < pattern.heads; ++head) {
    const int64_t end = pattern.offsets[(head + 1) * pattern.queries];
    for (int64_t run = pattern.offsets[head * pattern.queries] + 1; run < end; ++run) {
      pairs[run] = pairs[run - 1] + pattern.runs[run - 1].count;
    }
  }
  return pairs;
}

PatternRuns repeated(const PatternRuns& pattern, int64_t times) {
  PatternRuns made{pattern.heads, pattern.queries * times, pattern.keys, {0}, {}};
  for (int64_t row = 0; row < made.heads * made.queries; ++row) {
    const int64_t given = row / made.queries * pattern.queries + row % pattern.queries;
    made.runs.insert(made.runs.end(), pattern.runs.begin() + pattern.offsets[given],
                     pattern.runs.begin() + pattern.offsets[given + 1]);
    made.offsets.push_back(std::ssize(made.runs));
  }
  return made;
}

Plan make_plan(const PatternRuns& pattern, bool rows_are_keys, int32_t panel_height) {
  Plan plan;
  plan.panel_height = panel_height;
  std::optional<GridSteps> grid;
  std::vector<int32_t> order;
  for (int32_t head = 0; head < pattern.heads; ++head) {
    const auto offsets = std::span(pattern.offsets).subspan(head * pattern.queries);
    Intervals intervals =
        intervals_of(offsets.first(pattern.queries + 1), pattern.runs.data(), pattern.keys);
    if (rows_are_keys) intervals = transposed(intervals);
    const auto row_at = [&](int64_t query) {
      return std::span(pattern.runs).subspan(offsets[query], offsets[query + 1] - offsets[query]);
    };
    HeadPlanner planner(plan, intervals, head);
    if (const auto own = oarlock::attention::find_grid(pattern.queries, row_at); own != grid) {
      grid = own;
      order = grid ? planner.in_strips(*grid) : std::vector<int32_t>();
    }
    planner.run(order);
  }
  balance(plan, plan.panel_tasks, kPanelLimit, panel_height);
  balance(plan, plan.row_tasks, kRowLimit, 1);
  return plan;
}

}  // namespace oarlock::gpu::attention
