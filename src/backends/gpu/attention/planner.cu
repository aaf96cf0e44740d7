#include "backends/gpu/attention/planner.h"

namespace oarlock::gpu::attention {
namespace {

/// Rows of words, of a row-major output.
struct Spoilable {
  OARLOCK_DEVICE void spoil(int64_t row) const {
    // In every type of float, this is a NaN.
    for (int64_t word = 0; word < words; ++word) {
      data[row * words + word] = UINT16_MAX;
    }
  }

  uint16_t* data = nullptr;
  int64_t words = 0;
};

Spoilable spoilable(const Call& call, const char* name, int64_t rows) {
  if (name == nullptr) return {};
  const AnyView output = call.output(name);
  return {static_cast<uint16_t*>(output.handle()),
          output.size() / rows * output.dtype().bytes() / int64_t{sizeof(uint16_t)}};
}

}  // namespace

Planner::Planner(const Call& call, bool has_indices) : call_(call), has_indices_(has_indices) {
  const bool is_causal = has_indices && call.attribute<bool>("causal");
  const bool has_pattern = !has_indices && call.has("pattern");
  if (call.has("key_range") || is_causal || !(has_indices || has_pattern)) {
    ranges_ = read_ranges(call, is_causal);
  }
  if (has_pattern) {
    heads_ = heads_of_pattern(call);
    return;
  }
  heads_.batches = ranges_.batches;
  if (!has_indices) return;
  const AnyView indices = call.input("indices");
  heads_.heads = indices.shape(1);
  if (indices.stride(0) != 0) heads_.batches = indices.shape(0);
}

Ranges Planner::ranges() const {
  return has_indices_ && call_.attribute<int64_t>("block_size") == 1 ? Ranges{} : ranges_;
}

PlanView Planner::plan(const PlanRequest& request) {
  if (has_indices_) {
    return request.rows_are_keys ? plan_choosing_queries(call_, request, ranges_, heads_)
                                 : plan_chosen_keys(call_, request, ranges_, heads_, chosen_);
  }
  if (!call_.has("pattern")) return plan_ranges(call_, request, ranges_);
  const PlanView plan = plan_pattern(call_, request);
  return ranges_.data == nullptr ? plan : narrowed_plan(call_, request, ranges_, heads_, plan);
}

Pairs Planner::pairs() const {
  const bool has_pattern = !has_indices_ && call_.has("pattern");
  return {has_pattern ? places_of_pattern(call_, false) : Places{}, chosen_, ranges_,
          static_cast<int32_t>(call_.input("k").shape(2))};
}

void Planner::spoil_bad_rows(const char* output, const char* other_output) const {
  if (!has_indices_) return;
  const AnyView q = call_.input("q");
  const int64_t heads = q.shape(1);
  const int64_t queries = q.shape(2);
  const int64_t rows = q.shape(0) * heads * queries;
  const Spoilable first = spoilable(call_, output, rows);
  const Spoilable second = spoilable(call_, other_output, rows);
  const int64_t sharing = heads / heads_.heads;
  const int64_t lists = heads_.count();
  const bool* is_bad = chosen_.is_bad;
  call_.for_each(rows, [=] __device__(int64_t row) {
    if (!is_bad[row / queries / sharing % lists * queries + row % queries]) return;
    first.spoil(row);
    second.spoil(row);
  });
}

}  // namespace oarlock::gpu::attention
