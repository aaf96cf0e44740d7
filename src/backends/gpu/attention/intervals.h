// One head of a pattern as intervals, which is the form that planning works on.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "oarlock/pattern.h"
#include "ops/attention/dilation.h"

namespace oarlock::gpu::attention {

using oarlock::attention::Axis;

struct Interval {
  int64_t first;
  int64_t end;
};

/// For each place among the rows, rising intervals of places among the columns, which never touch.
struct Intervals {
  [[nodiscard]] std::span<const Interval> of(int64_t place) const {
    return {all.data() + offsets[place], all.data() + offsets[place + 1]};
  }

  Axis rows;
  Axis columns;
  std::vector<int64_t> offsets;
  std::vector<Interval> all;
};

/// Queries are the rows. `offsets` has one more item than there are of those.
Intervals intervals_of(std::span<const int64_t> offsets, const KeyRun* runs, int64_t keys);

/// It takes time by intervals, not by pairs.
Intervals transposed(const Intervals& given);

}  // namespace oarlock::gpu::attention
