#include "ops/attention/weights_problem.h"

#include <cmath>

#include "core/layout.h"
#include "core/pattern/places.h"

namespace oarlock::attention {

WeightsProblem::WeightsProblem(const Call& call)
    : KeyLimits(call),
      batches(call.size("B")),
      heads(call.size("H")),
      kv_heads(call.size("Hkv")),
      heads_per_kv(kv_heads == 0 ? 0 : heads / kv_heads),
      head_size(call.size("D")),
      pairs(call.find<Pattern>("pattern")->nnz()),
      scale(
          call.attribute<double>("scale").value_or(1 / std::sqrt(std::max<int64_t>(head_size, 1)))),
      softcap(call.attribute<double>("softcap")),
      bias(call.optional_input("bias")),
      pattern_(PatternStorage::of(*call.find<Pattern>("pattern"))),
      pairs_before_(pairs_before_runs(pattern_)),
      pattern_heads_(leading_dims(pattern_.shape, 2), heads, heads_per_kv) {
  runs = (std::ssize(pairs_before_) - 1) / std::max<int64_t>(pattern_.heads, 1);
  if (call.has("relative_bias")) relative_bias.emplace(call, *this);
}

int64_t WeightsProblem::first_place(int64_t batch, int64_t head, int64_t query) const {
  return RowPlaces(pattern_, pairs_before_, pattern_heads_.of(batch, head), query).first();
}

int64_t WeightsProblem::list_row(int64_t batch, int64_t head, int64_t query, int64_t place,
                                 ListedPairs& listed) const {
  const KeyFilter filter = key_filter(batch);
  const KeyRange range = key_range(batch, query);
  for (const KeyRun run : pattern_.row(pattern_heads_.of(batch, head) * queries + query)) {
    listed.reserve(run.count);
    int64_t* own_keys = listed.keys.data() + listed.count;
    int64_t* places = listed.places.data() + listed.count;
    int64_t kept = 0;
    if (filter.flags == nullptr && !has_ranges()) {
      for (int64_t key = run.start; kept < run.count; ++kept, key += run.step) {
        own_keys[kept] = key;
        places[kept] = place + kept;
      }
    } else {
      for (int32_t step = 0; step < run.count; ++step) {
        const int32_t key = run.start + step * run.step;
        own_keys[kept] = key;
        places[kept] = place + step;
        kept += range.holds(key) && filter.keeps(key) ? 1 : 0;
      }
    }
    listed.count += kept;
    place += run.count;
  }
  return place;
}

}  // namespace oarlock::attention
