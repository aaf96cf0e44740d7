#include "backends/gpu/attention/intervals.h"

#include <algorithm>
#include <numeric>

namespace oarlock::gpu::attention {
namespace {

// With fewer queries for each remainder, most of a panel's rows would share no key.
constexpr int64_t kLeastQueriesPerRemainder = 16;

/// How many intervals a run makes among keys that are sorted by their remainder of `step`.
int32_t pieces_of(const KeyRun& run, int32_t step) {
  return step % run.step == 0 ? std::min(run.count, step / run.step) : run.count;
}

/// The step that most pairs vote for, if it makes fewer intervals than 1 does.
int32_t best_step(std::span<const KeyRun> runs) {
  oarlock::attention::StepVote vote;
  for (const KeyRun& run : runs) {
    // Any two keys make a run.
    if (run.count > 2 && run.step != 1) vote.add(run.step, run.count);
  }
  int64_t saved = 0;
  int64_t plain = 0;
  for (const KeyRun& run : runs) {
    plain += pieces_of(run, 1);
    saved += pieces_of(run, 1) - pieces_of(run, vote.leader);
  }
  return 2 * saved > plain ? vote.leader : 1;
}

void add_row(std::span<const KeyRun> runs, const Axis& keys, std::vector<Interval>& all) {
  const auto first = std::ssize(all);
  for (const KeyRun& run : runs) {
    const int32_t pieces = pieces_of(run, keys.step());
    for (int32_t piece = 0; piece < pieces; ++piece) {
      const int64_t place = keys.place_of(run.start + piece * run.step);
      all.push_back({place, place + (run.count - piece - 1) / pieces + 1});
    }
  }
  if (first == std::ssize(all)) return;
  if (keys.step() > 1) std::ranges::sort(all.begin() + first, all.end(), {}, &Interval::first);
  auto last = all.begin() + first;
  for (auto next = last + 1; next != all.end(); ++next) {
    if (next->first == last->end) {
      last->end = next->end;
    } else {
      *++last = *next;
    }
  }
  all.erase(last + 1, all.end());
}

/// Visits the places that are in `own` and not in `others`.
template <class Visit>
void for_each_difference(std::span<const Interval> own, std::span<const Interval> others,
                         Visit visit) {
  auto other = others.begin();
  for (const Interval& interval : own) {
    for (int64_t place = interval.first; place < interval.end;) {
      while (other != others.end() && other->end <= place) {
        ++other;
      }
      if (other != others.end() && other->first <= place) {
        place = other->end;
      } else {
        visit(place++);
      }
    }
  }
}

}  // namespace

Intervals intervals_of(std::span<const int64_t> offsets, const KeyRun* runs, int64_t keys) {
  const int64_t queries = std::ssize(offsets) - 1;
  const int32_t step = best_step({runs + offsets.front(), runs + offsets.back()});
  Intervals made{.rows = {queries, queries / step >= kLeastQueriesPerRemainder ? step : 1},
                 .columns = {keys, step},
                 .offsets = {0},
                 .all = {}};
  for (int64_t place = 0; place < made.rows.places(); ++place) {
    if (const int32_t query = made.rows.index_at(place); query >= 0) {
      add_row({runs + offsets[query], runs + offsets[query + 1]}, made.columns, made.all);
    }
    made.offsets.push_back(std::ssize(made.all));
  }
  return made;
}

Intervals transposed(const Intervals& given) {
  // A column's interval opens at a row that has it where the row before has not, and closes at the
  // reverse. The last place is unused, so they all close.
  const auto before = [&](int64_t row) {
    return row > 0 ? given.of(row - 1) : std::span<const Interval>();
  };
  Intervals made{.rows = given.columns,
                 .columns = given.rows,
                 .offsets = std::vector<int64_t>(given.columns.places() + 1),
                 .all = {}};
  for (int64_t row = 0; row < given.rows.places(); ++row) {
    for_each_difference(given.of(row), before(row), [&](int64_t own) { ++made.offsets[own + 1]; });
  }
  std::partial_sum(made.offsets.begin(), made.offsets.end(), made.offsets.begin());
  made.all.resize(made.offsets.back());
  std::vector<int64_t> next = made.offsets;
  for (int64_t row = 0; row < given.rows.places(); ++row) {
    for_each_difference(given.of(row), before(row),
                        [&](int64_t own) { made.all[next[own]].first = row; });
    for_each_difference(before(row), given.of(row),
                        [&](int64_t own) { made.all[next[own]++].end = row; });
  }
  return made;
}

}  // namespace oarlock::gpu::attention
