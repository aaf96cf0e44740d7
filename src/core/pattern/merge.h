// The union and intersection of rows. The work goes by runs, not by keys, wherever the steps allow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/pattern/runs.h"

namespace oarlock {

void write_union(std::span<const KeyRun> a_runs, std::span<const KeyRun> b_runs, RunWriter& row);
void write_intersection(std::span<const KeyRun> a_runs, std::span<const KeyRun> b_runs,
                        RunWriter& row);

/// The keys that are in both. There may be none.
KeyRun common_keys(KeyRun a, KeyRun b);

/// The runs that end at or after `first`, and start before `end`.
inline std::span<const KeyRun> runs_between(std::span<const KeyRun> runs, int64_t first,
                                            int64_t end) {
  const auto from =
      std::ranges::partition_point(runs, [first](const KeyRun& run) { return run.last() < first; });
  return {from, std::partition_point(from, runs.end(),
                                     [end](const KeyRun& run) { return run.start < end; })};
}

}  // namespace oarlock
