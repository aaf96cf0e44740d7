// The gradient of a relative bias. Many pairs add to each entry, and there are no atomics. So a
// warp takes a lot of one head's queries, works out their scores again, and sums in a row of its
// own.
#pragma once

#include "backends/gpu/attention/adjusting.h"
#include "backends/gpu/attention/slices.h"
#include "backends/gpu/call.h"

namespace oarlock::gpu::attention {

inline constexpr int kTableThreads = 128;

/// By the whole warp. The first lane of each team has a term, unless its entry is -1.
OARLOCK_DEVICE void add_terms(double* sums, int32_t entry, double term, int team) {
  double total = 0;
  bool is_first = entry >= 0 && lane_index() % team == 0;
  for (int lane = 0; lane < kWarp; lane += team) {
    const bool is_same = shuffle(entry, lane) == entry;
    const double other = shuffle(term, lane);
    if (is_same) total += other;
    if (is_same && lane < lane_index()) is_first = false;
  }
  if (is_first) sums[entry] += total;
  sync_warp();
}

template <class T>
OARLOCK_DEVICE void add_query_to_table(const Job<T>& job, const Pairs& pairs, Head head,
                                       int32_t query, double* sums) {
  using Sum = SumOf<T>;
  const Adjuster<T, Pass::kQueries> adjuster(job, head);
  const int team = team_for(job.rows[0].width);
  const auto dot = [&](int which, int32_t key) {
    const Matrices<T>& rows = job.rows[which];
    const Matrices<T>& columns = job.columns[which];
    return sum_lanes(
        share_of_dot(rows, rows.start(head), query, columns, columns.start(head), key, team), 1,
        team);
  };
  const int64_t place = job.place_of(head, query, job.queries);
  const Weighting<Sum> weighting = job.weighting_at(place, job.summaries[place]);
  RunReader runs(pairs, head.batch, job.pattern_head_of(head), job.queries, query);
  for (KeyRun run; runs.read(run);) {
    for (int done = 0; done < run.count; done += kWarp / team) {
      const int step = done + lane_index() / team;
      int32_t key = step < run.count ? run.start + step * run.step : -1;
      if (key >= 0 && job.hides(head, key)) key = -1;
      Sum score = dot(0, key) * job.scale;
      Sum gradient = dot(1, key);
      if (key >= 0) {
        score = adjuster.adjusted(score, query, key);
        gradient *= adjuster.drops(query, key) ? 0 : job.adjustments.gain;
        differentiate(score, gradient, weighting);
      }
      add_terms(sums, key < 0 ? -1 : job.adjustments.table.entry_of(query, key), gradient, team);
    }
  }
}

/// `parts` is [H, lots, entries].
template <class T>
__global__ void __launch_bounds__(kTableThreads)
    sum_table_parts(const Job<T> job, const Pairs pairs, int64_t lots, double* parts) {
  for (const int64_t part : items_of_warp(job.heads * lots)) {
    for (int64_t row = part % lots; row < job.batches * job.queries; row += lots) {
      add_query_to_table(job, pairs, {row / job.queries, part / lots},
                         static_cast<int32_t>(row % job.queries),
                         parts + part * job.adjustments.table.entries());
    }
  }
}

/// A warp adds up `count` parts for each entry of each of the gradient's rows.
template <class To>
__global__ void __launch_bounds__(kTableThreads)
    add_table_parts(const double* parts, int64_t rows, int64_t count, int64_t entries, To* to) {
  for (const int64_t place : items_of_warp(rows * entries)) {
    const double* own = parts + place / entries * count * entries + place % entries;
    double sum = 0;
    for (int64_t part = lane_index(); part < count; part += kWarp) {
      sum += own[part * entries];
    }
    sum = sum_lanes(sum);
    if (lane_index() == 0) to[place] = narrow<To>(static_cast<SumOf<To>>(sum));
  }
}

/// The job has its summaries, and no heads are joined.
template <class T>
void find_table_gradient(const Call& call, const Job<T>& job, const Pairs& pairs) {
  constexpr int64_t kWarpsInAll = 8192;
  constexpr int64_t kMostSums = 1 << 24;
  const AnyView gradient = call.output("drelative_bias");
  const int64_t entries = job.adjustments.table.entries();
  const int64_t warps = smaller(kWarpsInAll, kMostSums / entries);
  const int64_t lots = smaller(warps / job.heads + 1, job.batches * job.queries);
  const int64_t count = times(job.heads * lots, entries);
  auto* parts = call.room<double>(count);
  call.fill(parts, 0, count * int64_t{sizeof(double)});
  const auto warp_for_each = [&](int64_t items) {
    return Grid{ceil_div(items, kTableThreads / call.chip().warp), kTableThreads};
  };
  call.launch(sum_table_parts<T>, warp_for_each(job.heads * lots), job, pairs, lots, parts);
  const int64_t rows = gradient.size() / entries;
  dispatch<T, float>(gradient.dtype(), [&]<class To>() {
    call.launch(add_table_parts<To>, warp_for_each(gradient.size()), parts, rows,
                job.heads * lots / rows, entries, static_cast<To*>(gradient.handle()));
  });
}

}  // namespace oarlock::gpu::attention
