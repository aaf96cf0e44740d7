// Finding elements by their row-major numbers, in views of one shape with any strides.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/vendor.h"

namespace oarlock::gpu {

/// The axes of kViews views, innermost first, and joined wherever all the views allow it. A Step is
/// a number of elements, or anything that adds and scales as one does.
template <class Step, int kViews>
struct Walk {
  // One more than a tensor's, for the words of an element.
  static constexpr int kMaxAxes = 17;

  struct Axis {
    int64_t size = 1;
    Step steps[kViews] = {};
  };

  void add(const Axis& outer) {
    if (outer.size == 1) return;
    Axis& last = axes[std::max(rank - 1, 0)];
    const auto continues = [&](Step inner, Step step) { return step == inner * last.size; };
    if (rank > 0 && std::equal(last.steps, last.steps + kViews, outer.steps, continues)) {
      last.size *= outer.size;
    } else {
      axes[rank++] = outer;
    }
  }

  /// Moves each view's place to an element, which is numbered by the axes from `first` on.
  OARLOCK_DEVICE void advance(int first, uint64_t number, Step (&places)[kViews]) const {
    OARLOCK_ROLLED
    for (int axis = first; number != 0; ++axis) {
      const uint64_t outer = axis + 1 == rank ? 0 : number / axes[axis].size;
      const auto index = static_cast<int64_t>(number - outer * axes[axis].size);
      OARLOCK_UNROLL
      for (int view = 0; view < kViews; ++view) {
        places[view] = places[view] + axes[axis].steps[view] * index;
      }
      number = outer;
    }
  }

  int rank = 0;
  Axis axes[kMaxAxes];
};

}  // namespace oarlock::gpu
