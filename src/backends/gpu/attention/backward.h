// The steps of the backward pass.
#pragma once

#include <tuple>
#include <utility>

#include "backends/gpu/attention/passes.h"
#include "backends/gpu/attention/starting.h"
#include "backends/gpu/attention/summaries.h"
#include "backends/gpu/attention/table_gradient.h"

namespace oarlock::gpu::attention {

/// Sets the job's summaries and recounts.
template <class T>
void summarise(const Call& call, Job<T>& job, const Pairs& pairs) {
  using Sum = SumOf<T>;
  const int64_t count = call.input("lse").size();
  const auto input = [&](const char* name) {
    return call.has(name) ? matrices_of<Sum>(call.input(name), job.heads) : Matrices<Sum>{};
  };
  std::tie(job.summaries, job.recounts) = call.rooms<Summary<Sum>, Weighting<Sum>>({count, count});
  const int warp = call.chip().warp;
  const int64_t warps = job.batches * job.heads * ceil_div(job.queries, warp);
  call.launch(summarise_queries<T>, {ceil_div(warps, kSummaryThreads / warp), kSummaryThreads}, job,
              pairs, matrices_of<T>(call.input("out"), job.heads), input("lse"), input("grad_lse"));
}

/// `job` is that for the queries.
template <class T>
void run_pass_for_keys(const Call& call, Job<T> job, Planner& planner) {
  const AnyView outputs[] = {call.output("dk"), call.output("dv")};
  const int64_t group = job.columns[0].group;
  std::swap(job.rows, job.columns);
  job.row_count = outputs[0].shape(2);
  for (int which = 0; which < 2; ++which) {
    Results<T>& results = job.results[which] = results_in<T>(outputs[which]);
    if (group > 1) results.unrounded = call.room<SumOf<T>>(outputs[which].size() * group);
  }
  add_plan<Pass::kKeys>(call, planner, job);
  run_pass<Pass::kKeys>(call, job);
  for (int which = 0; which < 2 && group > 1; ++which) {
    const Results<T>& results = job.results[which];
    const int64_t heads = outputs[which].shape(0) * outputs[which].shape(1);
    add_heads(call, results.unrounded, {heads, group}, {heads, 1}, job.row_count * results.width,
              results.finished);
  }
}

template <class T>
void run_pass_for_queries(const Call& call, Job<T> job) {
  job.results[0] = results_in<T>(call.output("dq"));
  const int64_t pairs = job.adjustments.pairs;
  if (pairs == 0 || !call.has("dbias")) return run_pass<Pass::kQueries>(call, job);

  const AnyView bias = call.input("bias");
  SumOf<T>* dscores = job.adjustments.dscores = call.room<SumOf<T>>(bias.size());
  call.fill(dscores, 0, bias.size() * int64_t{sizeof(SumOf<T>)});
  run_pass<Pass::kQueries>(call, job);
  const AnyView dbias = call.output("dbias");
  const int rank = dbias.rank();
  const Head kept{rank > 2 ? dbias.shape(0) : 1, rank > 1 ? dbias.shape(rank - 2) : 1};
  add_heads(call, dscores, {bias.shape(0), bias.shape(1)}, kept, pairs,
            static_cast<T*>(dbias.handle()));
}

template <class T>
void backward(const Call& call, bool has_indices) {
  if (call.input("lse").size() == 0) {
    clear_output(call, "dk");
    clear_output(call, "dv");
    if (has_indices) return;
    clear_output(call, "dbias");
    clear_output(call, "drelative_bias");
    return;
  }
  Planner planner(call, has_indices);
  Job<T> job = start_job<T>(call, planner);
  job.rows[1] = matrices_of<T>(call.input("grad"), job.heads);
  Job<T> of_queries = with_joined_heads(job, planner);
  add_plan<Pass::kQueries>(call, planner, of_queries);
  summarise(call, job, planner.pairs());
  of_queries.summaries = job.summaries;
  of_queries.recounts = job.recounts;
  run_pass_for_queries(call, of_queries);
  planner.spoil_bad_rows("dq");
  if (!has_indices && call.has("drelative_bias")) find_table_gradient(call, job, planner.pairs());
  run_pass_for_keys(call, job, planner);
}

}  // namespace oarlock::gpu::attention
