// What the backward pass works out for each query, before its two passes.
//
// A query whose lse is coarse is recounted here. Its weights add up to 1 only if both passes then
// get the very same scores, and the two paths round differently. So the recount rounds as the row
// path does, and a NaN in the query's summary hands every panel that has it over to that path.
#pragma once

#include "backends/gpu/attention/adjusting.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/slices.h"
#include "backends/gpu/attention/softmax.h"

namespace oarlock::gpu::attention {

/// By the whole warp, with a team of lanes for each key.
template <class T, class Sum>
OARLOCK_DEVICE Weighting<Sum> recount(const Job<T>& job, const Pairs& pairs, Head head,
                                      int32_t query, Summary<Sum> given) {
  const Adjuster<T, Pass::kQueries> adjuster(job, head);
  const Matrices<T>& q = job.rows[0];
  const Matrices<T>& k = job.columns[0];
  const int team = team_for(q.width);
  const auto dot = [&](const Matrices<T>& left, int32_t left_row, const Matrices<T>& right,
                       int32_t right_row) {
    return sum_lanes(
        share_of_dot(left, left.start(head), left_row, right, right.start(head), right_row, team),
        1, team);
  };
  Softmax<Sum> softmax;
  Sum longest_key = 0;
  RunReader runs(pairs, head.batch, job.pattern_head_of(head), job.queries, query);
  for (KeyRun run; runs.read(run);) {
    for (int done = 0; done < run.count; done += kWarp / team) {
      const int step = done + lane_index() / team;
      int32_t key = step < run.count ? run.start + step * run.step : -1;
      if (key >= 0 && job.hides(head, key)) key = -1;
      Sum score = dot(q, query, k, key) * job.scale;
      longest_key = std::fmax(longest_key, dot(k, key, k, key));
      if (key < 0) continue;
      if (job.adjustments.are_on) score = adjuster.adjusted(score, query, key);
      softmax.raise(score);
      softmax.add(score);
    }
  }
  softmax.join_lanes(team);
  const Sum log_total = std::log(softmax.total);
  const Sum dot_size = larger(job.scale, -job.scale) * std::sqrt(dot(q, query, q, query)) *
                       std::sqrt(highest_of_lanes(longest_key, team, kWarp));
  if (softmax.total > 0 && recount_explains(given.lse, softmax.top, log_total, dot_size)) {
    return {softmax.top, log_total, given.mean};
  }
  return {given.lse, 0, given.mean};
}

/// By the whole warp, which gives each lane the product of the two arrays' row `first + lane`.
template <bool kArePacked, class T>
OARLOCK_DEVICE SumOf<T> dot_rows(const Matrices<T>& left, const Matrices<T>& right, Head head,
                                 int32_t first, int count) {
  // Enough loads under way to keep the memory busy.
  constexpr int kAtOnce = kArePacked ? 8 / sizeof(T) : 1;
  const T* starts[] = {left.start(head), right.start(head)};
  const int team = team_for(left.width);
  const int mate = lane_index() & (team - 1);
  SumOf<T> own = 0;
  // A team takes the rows of its own lanes.
  for (int done = 0; done < smaller(team, count); done += kAtOnce) {
    SumOf<T> shares[kAtOnce] = {};
    OARLOCK_ROLLED
    for (int value = mate * kSliceItems; value < left.width; value += team * kSliceItems) {
      Slice<T> slices[kAtOnce][2];
      OARLOCK_UNROLL
      for (int step = 0; step < kAtOnce; ++step) {
        const int row = lane_index() - mate + done + step;
        const bool is_there = done + step < team && row < count;
        slices[step][0].template load<kArePacked>(left, starts[0], is_there ? first + row : -1,
                                                  value);
        slices[step][1].template load<kArePacked>(right, starts[1], is_there ? first + row : -1,
                                                  value);
      }
      OARLOCK_UNROLL
      for (int step = 0; step < kAtOnce; ++step) {
        shares[step] += slices[step][0].dot(slices[step][1]);
      }
    }
    sum_in_teams(shares, team);
    OARLOCK_UNROLL
    for (int step = 0; step < kAtOnce; ++step) {
      if (mate == done + step) own = shares[step];
    }
  }
  return own;
}

inline constexpr int kSummaryThreads = 128;

/// A lane for each query. The last two inputs have a width of 1, and one may be missing.
template <class T>
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_queries(const Job<T> job, const Pairs pairs, Matrices<T> out, Matrices<SumOf<T>> lse,
                      Matrices<SumOf<T>> grad_lse) {
  using Sum = SumOf<T>;
  const int64_t of_head = ceil_div(job.queries, kWarp);
  for (const int64_t work : items_of_warp(job.batches * job.heads * of_head)) {
    const Head head{work / of_head / job.heads, work / of_head % job.heads};
    const auto first = static_cast<int32_t>(work % of_head * kWarp);
    const int count = at_most(kWarp, job.queries - first);
    const int32_t query = first + smaller(lane_index(), count - 1);
    const auto read = [&](const Matrices<Sum>& from) {
      return from.data == nullptr ? 0 : from.start(head)[query * from.row_stride];
    };
    Summary<Sum> own{read(lse), -read(grad_lse)};
    own.mean += job.rows[1].is_packed && out.is_packed
                    ? dot_rows<true>(job.rows[1], out, head, first, count)
                    : dot_rows<false>(job.rows[1], out, head, first, count);
    if (own.lse == -infinity<Sum>()) own.lse = infinity<Sum>();
    const int64_t place = job.place_of(head, query, job.queries);
    const bool writes = lane_index() < count;
    const bool needs_recount = writes && is_coarse<T>(own.lse);
    if (writes) job.summaries[place] = {own.lse, needs_recount ? not_a_number<Sum>() : own.mean};

    uint64_t waiting = ballot(needs_recount);
    for (int lane = 0; waiting != 0; ++lane, waiting >>= 1) {
      if (waiting % 2 == 0) continue;
      const Weighting<Sum> found = recount(job, pairs, head, first + lane, shuffle(own, lane));
      if (lane_index() == lane) job.recounts[place] = found;
    }
  }
}

}  // namespace oarlock::gpu::attention
