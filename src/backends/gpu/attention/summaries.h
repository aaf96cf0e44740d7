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
OARLOCK_DEVICE Weighting<Sum> recount(const Job<T>& job, int64_t place, Summary<Sum> given) {
  const auto [head, query] = job.query_at(place);
  const Adjuster<T, Pass::kQueries> adjuster(job, head);
  const Matrices<T>& q = job.rows[0];
  const Matrices<T>& k = job.columns[0];
  const int team = team_for(q.width);
  const auto dot = [&, head = head](const Matrices<T>& left, int32_t left_row,
                                    const Matrices<T>& right, int32_t right_row) {
    return sum_lanes(
        share_of_dot(left, left.start(head), left_row, right, right.start(head), right_row, team),
        1, team);
  };
  Softmax<Sum> softmax;
  Sum longest_key = 0;
  const int64_t line = job.line_of(head, query);
  for (int64_t index = job.pattern.offsets[line]; index < job.pattern.offsets[line + 1]; ++index) {
    const KeyRun run = job.pattern.runs[index];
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

/// A team of lanes for each query. The last two inputs have a width of 1, and one may be missing.
template <class T>
__global__ void summarise_queries(const Job<T> job, int64_t count, Matrices<T> out,
                                  Matrices<SumOf<T>> lse, Matrices<SumOf<T>> grad_lse) {
  using Sum = SumOf<T>;
  const Matrices<T>& grad = job.rows[1];
  const int team = team_for(out.width);
  const int teams = kWarp / team;
  for (const int64_t work : items_of_warp(ceil_div(count, teams))) {
    const int64_t place = work * teams + lane_index() / team;
    const Query query = job.query_at(smaller(place, count - 1));
    const auto read = [&](const Matrices<Sum>& from) {
      return from.data == nullptr ? 0 : from.start(query.head)[query.index * from.row_stride];
    };
    const Sum share = share_of_dot(grad, grad.start(query.head), query.index, out,
                                   out.start(query.head), query.index, team);
    Summary<Sum> own{read(lse), sum_lanes(share, 1, team) - read(grad_lse)};
    if (own.lse == -infinity<Sum>()) own.lse = infinity<Sum>();
    const bool writes = lane_index() % team == 0 && place < count;
    const bool needs_recount = writes && is_coarse<T>(own.lse);
    if (writes) job.summaries[place] = {own.lse, needs_recount ? not_a_number<Sum>() : own.mean};

    uint64_t waiting = ballot(needs_recount);
    for (int lane = 0; waiting != 0; ++lane, waiting >>= 1) {
      if (waiting % 2 == 0) continue;
      const Weighting<Sum> found = recount(job, work * teams + lane / team, shuffle(own, lane));
      if (lane_index() == lane) job.recounts[place] = found;
    }
  }
}

}  // namespace oarlock::gpu::attention
