// From a call to its first Job.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <string>
#include <tuple>

#include "backends/gpu/attention/inputs.h"
#include "backends/gpu/attention/planner.h"

namespace oarlock::gpu::attention {

/// The sum of the attribute and the array, which may not be written yet.
inline const uint64_t* seed_of(const Call& call) {
  const auto seed = static_cast<uint64_t>(call.attribute_or<int64_t>("seed", 0));
  if (!call.has("seed_array")) return call.on_device(seed);
  auto* sum = call.room<uint64_t>(1);
  const void* array = call.input("seed_array").handle();
  const DType dtype = call.input("seed_array").dtype();
  call.for_each(
      1, [=] __device__(int64_t) { *sum = seed + load_integer_as<uint64_t>(array, dtype, 0); });
  return sum;
}

/// The device cannot raise an error without waiting, so a position that is too large sets `is_bad`.
inline oarlock::attention::Positions positions_of(const Call& call, const char* name, int64_t first,
                                                  uint32_t* is_bad) {
  if (!call.has(name)) return {nullptr, static_cast<int32_t>(first)};
  const AnyView given = call.input(name);
  const void* data = given.handle();
  const DType dtype = given.dtype();
  const int64_t stride = given.stride(0);
  auto* own = call.room<int32_t>(given.size());
  call.for_each(given.size(), [=] __device__(int64_t index) {
    const auto value = load_integer_as<int64_t>(data, dtype, index * stride);
    const bool fits = oarlock::attention::is_position(value);
    own[index] = fits ? static_cast<int32_t>(value) : 0;
    if (!fits) *is_bad = 1;
  });
  return {own, 0};
}

/// It is all NaN if a position is too large.
template <class T>
Table<SumOf<T>> table_of(const Call& call) {
  using Sum = SumOf<T>;
  const AnyView given = call.input("relative_bias");
  const int64_t entries = given.shape(1);
  const int64_t room = entries + 2 * int64_t{kTableMargin};
  Sum* values = nullptr;
  uint32_t* is_bad = nullptr;
  std::tie(values, is_bad) = call.rooms<Sum, uint32_t>({given.shape(0) * room, 1});
  call.fill(is_bad, 0, sizeof(*is_bad));
  const int64_t lead = call.input("k").shape(2) - call.input("q").shape(2);
  const Table<Sum> table{values, positions_of(call, "query_positions", lead, is_bad),
                         positions_of(call, "key_positions", 0, is_bad),
                         static_cast<int32_t>(entries / 2)};
  const void* data = given.handle();
  const bool is_float = given.dtype() == kFloat32;
  const int64_t of_head = given.stride(0);
  const int64_t of_entry = given.stride(1);
  call.for_each(given.shape(0) * room, [=] __device__(int64_t place) {
    const int64_t entry = smaller(larger<int64_t>(place % room - kTableMargin, 0), entries - 1);
    const int64_t own = place / room * of_head + entry * of_entry;
    const Sum value = is_float ? element_at<float>(data, own) : widen(element_at<T>(data, own));
    values[place] = *is_bad != 0 ? not_a_number<Sum>() : value;
  });
  return table;
}

template <class T>
Adjustments<T> adjustments_of(const Call& call, double scale) {
  using Sum = SumOf<T>;
  const oarlock::attention::Dropout dropout(call.attribute_or("dropout", 0.0));
  Adjustments<T> own{};
  own.least_kept = dropout.least_kept;
  own.gain = static_cast<Sum>(dropout.gain);
  if (dropout.is_on()) own.seed = seed_of(call);
  if (call.has("softcap")) {
    own.softcap = static_cast<Sum>(std::clamp<double>(call.attribute<double>("softcap"),
                                                      std::numeric_limits<Sum>::min(),
                                                      std::numeric_limits<Sum>::max()));
    own.panel_softcap = static_cast<float>(std::min<double>(own.softcap, 0x1p60));
    own.scale_over_softcap =
        static_cast<float>(std::clamp<double>(scale / own.panel_softcap, -FLT_MAX, FLT_MAX));
  }
  own.are_on = dropout.is_on() || own.softcap > 0;
  return own;
}

/// With q for rows, and k and v for columns.
template <class T>
Job<T> start_job(const Call& call, const Planner& planner) {
  const AnyView q = call.input("q");
  Job<T> job{};
  job.batches = q.shape(0);
  job.heads = q.shape(1);
  job.queries = job.row_count = q.shape(2);
  job.joined = 1;
  job.rows[0] = matrices_of<T>(q, job.heads);
  job.columns[0] = matrices_of<T>(call.input("k"), job.heads);
  job.columns[1] = matrices_of<T>(call.input("v"), job.heads);
  const double scale = call.attribute_or("scale", 1 / std::sqrt(larger<int64_t>(q.shape(3), 1)));
  job.scale = static_cast<SumOf<T>>(scale);
  job.binary_scale = static_cast<float>(job.scale * std::numbers::log2e);
  if (job.binary_scale < 0 || !std::isnormal(job.binary_scale)) job.binary_scale = 0;
  job.has_indices = planner.has_indices();
  job.rounds = call.attribute_or<std::string>("compute", "float") != "float";
  const KeyMask mask = key_mask_of(call);
  job.key_mask = mask.flags;
  job.mask_stride = mask.stride;
  job.adjustments = adjustments_of<T>(call, scale);
  if (!planner.has_indices() && call.has("bias") && call.input("bias").size() > 0) {
    job.adjustments.bias = matrices_of<T>(call.input("bias"), job.heads);
    job.adjustments.pairs = call.input("bias").shape(2);
    job.adjustments.are_on = true;
    job.pattern = places_of_pattern(call, /*has_bias=*/true);
  }
  if (!planner.has_indices() && call.has("relative_bias")) {
    job.adjustments.table = table_of<T>(call);
    job.adjustments.are_on = true;
  }
  job.ranges = planner.ranges();
  const PlanHeads own = planner.heads();
  job.pattern_heads = static_cast<uint32_t>(own.heads);
  job.sharing_heads = static_cast<uint32_t>(job.heads / own.heads);
  job.pattern_has_batch = own.batches > 1;
  job.copies = job.batches / own.batches * job.sharing_heads;
  return job;
}

/// It fails for strides that are negative, or whose common measure is too fine.
template <class T>
bool join_heads(Matrices<T>& rows, int64_t queries, int32_t group) {
  const int64_t row_stride = queries > 1 ? rows.row_stride : 0;
  if (row_stride < 0 || rows.head_stride < 0) return false;
  const int64_t measure = larger<int64_t>(std::gcd(row_stride, rows.head_stride), 1);
  const int64_t last = ((group - 1) * rows.head_stride + (queries - 1) * row_stride) / measure;
  if (larger(last, group * queries) > INT32_MAX || !suits_packed_row<T>(measure)) return false;
  rows.joining = {static_cast<uint32_t>(queries), static_cast<uint32_t>(rows.head_stride / measure),
                  static_cast<uint32_t>(row_stride / measure)};
  rows.row_stride = measure;
  rows.head_stride *= group;
  return true;
}

/// The heads that share their keys and their pairs become one head with more queries, whose panels
/// then read the keys once for them all. That pays with few queries, as in decoding, and where each
/// query has keys of its own.
template <class T>
Job<T> with_joined_heads(const Job<T>& given, const Planner& planner) {
  const int32_t group = given.columns[0].group;
  const bool pays = planner.has_indices() || given.queries <= kMaxPanelRows / 2;
  // A bias is found by each pair's own head.
  const bool is_biased = given.adjustments.pairs > 0 || given.adjustments.table.values != nullptr;
  if (group == 1 || !pays || given.sharing_heads % group != 0 || is_biased) {
    return given;
  }
  Job<T> job = given;
  for (Matrices<T>& rows : job.rows) {
    if (!join_heads(rows, job.queries, group)) return given;
  }
  job.joined = group;
  job.columns[0].group = job.columns[1].group = 1;
  job.heads /= group;
  job.sharing_heads /= group;
  job.copies /= group;
  job.queries = job.row_count = job.queries * group;
  return job;
}

template <class T>
Results<T> results_in(const AnyView& output) {
  return {static_cast<T*>(output.handle()), nullptr, nullptr,
          static_cast<int32_t>(output.shape(3))};
}

inline void clear_output(const Call& call, const char* name) {
  if (!call.has(name)) return;
  const AnyView output = call.output(name);
  call.fill(output.handle(), 0, output.size() * output.dtype().bytes());
}

}  // namespace oarlock::gpu::attention
