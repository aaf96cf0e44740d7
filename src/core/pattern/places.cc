#include "core/pattern/places.h"

namespace oarlock {

const std::vector<int64_t>& pairs_before_runs(const PatternStorage& pattern) {
  return pattern.plans.find_or_make<std::vector<int64_t>>(
      {"places", {}}, [&] { return pairs_before(pattern.table().all()); });
}

}  // namespace oarlock
