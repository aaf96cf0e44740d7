#include "backends/cpu/attention/plan.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "backends/cpu/attention/group_planner.h"
#include "base/arithmetic.h"
#include "base/message.h"
#include "base/parallel.h"
#include "ops/attention/dilation.h"
#include "ops/attention/grid_order.h"

namespace oarlock::cpu {
namespace {

// Enough tasks in one head to keep a machine busy, where the head has the rows for it.
constexpr int64_t kGroupsPerHead = 16;
// Splitting depends on the plan alone, so that results do not depend on the number of threads.
constexpr int64_t kMostPiecesPerHead = 64;
// A piece costs a copy of its rows' sums, which this much work hides.
constexpr int64_t kLeastPieceWorkPerRow = 192;
constexpr int64_t kLeastPieceWork = 512;
constexpr int64_t kStreamedPieceWork = 16384;

constexpr int64_t kSamplesPerPart = 16;
// A chosen block is cut only at multiples of this.
constexpr int64_t kCutKeys = 64;
constexpr double kPlanningCyclesPerRun = 60;

// The plan of a pattern with fewer runs than this is made with no estimate of its size.
constexpr double kLeastRunsToEstimate = 1 << 24;
constexpr int64_t kSampledGroups = 16;

/// The step of a dilated pattern, in which rows share keys with the rows one step away and not
/// with their neighbours. It is 1 unless most pairs of these queries are like that.
int32_t find_dilation(const PatternStorage& pattern, int64_t head, int64_t first, int64_t end) {
  RowReader reader(pattern);
  attention::StepVote vote;
  int32_t previous_start = 0;
  for (int64_t query = first; query < end; ++query) {
    KeyRun longest;
    int64_t pairs = 0;
    for (const KeyRun& run : reader.row(head, query)) {
      pairs += run.count;
      if (run.count > longest.count) longest = run;
    }
    const bool dilated = longest.count > 3 && 2 * int64_t{longest.count} > pairs &&
                         (query == first || (longest.start - previous_start) % longest.step != 0);
    previous_start = longest.start;
    vote.add(dilated ? longest.step : 1, pairs);
  }
  return vote.leader;
}

/// The query at `place`, when they are ordered by remainder and then by quotient.
int64_t query_at(int64_t place, int64_t queries, int64_t dilation) {
  if (dilation == 1) return place;
  const int64_t few = queries / dilation;
  const int64_t in_full_classes = queries % dilation * (few + 1);
  if (place < in_full_classes) return place % (few + 1) * dilation + place / (few + 1);
  place -= in_full_classes;
  return place % few * dilation + queries % dilation + place / few;
}

/// The order in which a head's queries go into groups.
struct QueryOrder {
  int32_t dilation = 1;
  std::optional<attention::GridSteps> grid{};
  /// Null unless strips suit the grid.
  std::shared_ptr<const std::vector<int32_t>> in_strips{};
};

/// How a head's rows are cut into groups.
struct Grouping {
  Grouping(const PatternStorage& pattern, int lanes, int64_t bundle)
      : queries(pattern.queries),
        bundle(bundle),
        rows(queries * bundle),
        panel_rows(int64_t{kPanelVectors} * lanes) {
    group_rows = std::clamp<int64_t>(rows / kGroupsPerHead / panel_rows * panel_rows, panel_rows,
                                     kMaxGroupRows);
    if (is_thin(pattern, rows)) group_rows = kMaxGroupRows;
    groups = ceil_div(rows, group_rows);
  }

  void list_members(int64_t group, const QueryOrder& order, std::vector<PlanRow>& members) const {
    const Interval own{group * group_rows, std::min((group + 1) * group_rows, rows)};
    if (order.in_strips) return list_tiles(own, *order.in_strips, members);
    members.clear();
    for (int64_t row = own.first; row < own.end; ++row) {
      const int64_t query = query_at(row / bundle, queries, order.dilation);
      members.push_back({static_cast<int32_t>(query), static_cast<int32_t>(row % bundle)});
    }
  }

  /// Each panel's rows rise, so that a relative bias has neighbouring entries for them.
  void list_tiles(Interval own, std::span<const int32_t> order,
                  std::vector<PlanRow>& members) const {
    members.clear();
    for (int64_t row = own.first; row < own.end; ++row) {
      members.push_back({order[row / bundle], static_cast<int32_t>(row % bundle)});
    }
    for (int64_t first = 0; first < own.size(); first += panel_rows) {
      std::ranges::sort(std::span(members).subspan(first, std::min(panel_rows, own.size() - first)),
                        {}, [](PlanRow row) { return std::pair(row.query, row.head); });
    }
  }

  int64_t queries;
  int64_t bundle;
  int64_t rows;
  int64_t panel_rows;
  int64_t group_rows;
  int64_t groups;
};

/// A head on the same grid as the `first` takes that one's strips, with no search of its own.
QueryOrder find_order(const PatternStorage& pattern, int lanes, const Grouping& grouping,
                      int64_t head, const QueryOrder& first) {
  RowReader reader(pattern);
  const auto row_at = [&](int64_t query) { return reader.row(head, query); };
  const std::optional<attention::GridSteps> grid =
      grouping.rows > 2 * grouping.panel_rows ? attention::find_grid(pattern.queries, row_at)
                                              : std::nullopt;
  if (grid == first.grid && first.in_strips) return first;
  if (grid && grid != first.grid) {
    GroupPlanner planner(pattern, lanes, grouping.rows);
    std::vector<PlanRow> members;
    const auto cost_of = [&](std::span<const int32_t> queries) {
      const int64_t rows = std::min<int64_t>(std::ssize(queries) * grouping.bundle, kMaxGroupRows);
      grouping.list_tiles({0, rows}, queries, members);
      return planner.plan(head, grid->column, members).work;
    };
    std::vector<int32_t> order =
        attention::order_in_strips(pattern.queries, *grid, grouping.panel_rows / grouping.bundle,
                                   ceil_div(int64_t{kMaxGroupRows}, grouping.bundle), cost_of);
    if (!order.empty()) {
      return {grid->column, grid, std::make_shared<const std::vector<int32_t>>(std::move(order))};
    }
  }
  return {find_dilation(pattern, head, 0, pattern.queries), grid};
}

/// Going by a few groups. A formula of a few bytes can have a plan that fills memory.
double estimate_bytes(const PatternStorage& pattern, int lanes, const Grouping& grouping) {
  const int64_t groups = pattern.heads * grouping.groups;
  const int64_t samples =
      ceil_div<int64_t>(std::min(groups, kSampledGroups * kSampledGroups), kSampledGroups);
  GroupPlanner planner(pattern, lanes, grouping.rows);
  std::vector<PlanRow> members;
  size_t bytes = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t place = sample_place(sample, samples, groups);
    const int64_t head = place / grouping.groups;
    grouping.list_members(place % grouping.groups, {}, members);
    const int32_t dilation =
        find_dilation(pattern, head, members.front().query, members.back().query + 1);
    grouping.list_members(place % grouping.groups, {dilation}, members);
    const Group& group = planner.plan(head, dilation, members);
    bytes += group.rows.size() * (sizeof(PlanRow) + sizeof(RowEnds)) +
             std::span(group.spans).size_bytes() + std::span(group.scattered).size_bytes() +
             std::span(group.runs).size_bytes();
  }
  return static_cast<double>(bytes) * static_cast<double>(groups) / static_cast<double>(samples);
}

Plan make_plan(const PatternStorage& pattern, int lanes, int64_t bundle) {
  const Grouping grouping(pattern, lanes, bundle);
  const int64_t groups = grouping.groups;
  const double runs = pattern.estimate_runs() * static_cast<double>(bundle);
  const int threads = threads_for(runs * kPlanningCyclesPerRun);
  if (runs > kLeastRunsToEstimate) require_room(estimate_bytes(pattern, lanes, grouping));
  // Each row is read twice.
  pattern.list_if_light();

  Plan plan(pattern.heads);
  std::vector<QueryOrder> orders(pattern.heads);
  if (pattern.heads > 0) orders[0] = find_order(pattern, lanes, grouping, 0, {});
  parallel_for(pattern.heads, threads, [&](int64_t head) {
    plan[head].groups.resize(groups);
    if (head > 0) orders[head] = find_order(pattern, lanes, grouping, head, orders[0]);
  });
  parallel_workers(pattern.heads * groups, threads, [&](TaskQueue& queue) {
    GroupPlanner planner(pattern, lanes, grouping.rows);
    std::vector<PlanRow> members;
    while (queue.take()) {
      const int64_t head = queue.task() / groups;
      const int64_t index = queue.task() % groups;
      grouping.list_members(index, orders[head], members);
      plan[head].groups[index] =
          planner.plan(head, orders[head].dilation, members, orders[head].in_strips != nullptr);
    }
  });
  parallel_for(pattern.heads, threads,
               [&](int64_t head) { cut_pieces(plan[head], kMostPiecesPerHead); });
  return plan;
}

}  // namespace

const Plan& plan_for(const PatternStorage& pattern, int lanes, int64_t bundle) {
  return pattern.plans.find_or_make<Plan>({"cpu attention", {lanes, bundle}}, [&] {
    return allocating_for("the pattern's plan", [&] { return make_plan(pattern, lanes, bundle); });
  });
}

void cut_pieces(HeadPlan& plan, int64_t most) {
  for (const Group& group : plan.groups) {
    plan.work += group.work;
    plan.scattered_pairs += std::ssize(group.scattered);
  }
  for (int64_t index = 0; index < std::ssize(plan.groups); ++index) {
    const Group& group = plan.groups[index];
    // A few rows on the row path each read the same keys, which a small piece keeps in the cache.
    const bool few_rows =
        plan.groups.size() == 1 && group.bands.empty() && group.size() > 1 && group.rising;
    // A lone group of panels streams its keys, and each piece starts that stream anew.
    const int64_t least_work = plan.groups.size() == 1 && !group.bands.empty()
                                   ? std::clamp(group.work / 8, kLeastPieceWork, kStreamedPieceWork)
                                   : kLeastPieceWork;
    const int64_t piece_work = std::max(
        {few_rows ? 0 : plan.work / most, group.size() * kLeastPieceWorkPerRow, least_work});
    // An eighth is the heaviest group of a causal pattern, which is better left whole.
    if (group.work <= std::max(plan.work / 8, 2 * piece_work)) {
      plan.pieces.push_back({.group = index, .keys = {}});
      continue;
    }
    const std::vector<KeyRange> ranges =
        split_keys({&group, 1}, static_cast<int>(group.work / piece_work));
    plan.split_groups.push_back({index, plan.partial_rows, static_cast<int>(ranges.size())});
    for (const KeyRange keys : ranges) {
      plan.pieces.push_back({index, keys, plan.partial_rows});
      plan.partial_rows += group.size();
    }
  }
  // Threads finish together if the light tasks come last, and causal groups grow heavier.
  if (!plan.groups.empty() && plan.split_groups.empty() &&
      2 * plan.groups.back().work * std::ssize(plan.groups) > 3 * plan.work) {
    std::reverse(plan.pieces.begin(), plan.pieces.end());
  }
}

BlockList BlockList::within(KeyRange keys) const {
  if (keys.covers(range)) return *this;
  keys = keys.within(range);
  if (keys.is_empty()) return {};
  const auto first = std::ranges::lower_bound(blocks, keys.first / size);
  return {{first, std::lower_bound(first, blocks.end(), ceil_div(keys.end, size))}, size, keys};
}

std::vector<KeyRange> split_keys(std::span<const Group> groups, int parts) {
  int64_t work = 0;
  for (const Group& group : groups) {
    work += group.work;
  }
  // Sampling at an odd interval keeps clear of the periods that patterns have.
  const int64_t interval = work / (parts * kSamplesPerPart) | 1;
  std::vector<int32_t> samples;
  int64_t until_next = interval / 2;
  const auto sample = [&](const KeyRun& run, int64_t cost) {
    for (; until_next < run.count * cost; until_next += interval) {
      samples.push_back(run.start + static_cast<int32_t>(until_next / cost) * run.step);
    }
    until_next -= run.count * cost;
  };
  for (const Group& group : groups) {
    for (const Span& span : group.spans) {
      sample(span.keys, kWholePanelKeyCost);
    }
    for (; until_next < std::ssize(group.scattered); until_next += interval) {
      samples.push_back(group.scattered[until_next]);
    }
    until_next -= std::ssize(group.scattered);
    for (const KeyRun& run : group.runs) {
      sample(run, 1);
    }
    for (const BlockList& list : group.lists) {
      const int64_t keys = list.about_keys();
      const int64_t cost = group.bands.empty() ? 1 : group.work / (keys + 1) + 1;
      for (; until_next < keys * cost; until_next += interval) {
        const int64_t place = until_next / cost;
        samples.push_back(list.keys_of(list.blocks[place / list.size]).first +
                          static_cast<int32_t>(place % list.size / kCutKeys * kCutKeys));
      }
      until_next -= keys * cost;
    }
  }

  std::sort(samples.begin(), samples.end());
  std::vector<KeyRange> ranges(1);
  for (size_t part = 1; part < static_cast<size_t>(parts) && !samples.empty(); ++part) {
    const int32_t cut = samples[part * samples.size() / parts];
    if (cut == ranges.back().first) continue;
    ranges.back().end = cut;
    ranges.push_back({.first = cut});
  }
  return ranges;
}

}  // namespace oarlock::cpu
