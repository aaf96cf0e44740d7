// What says which pairs a call has, as the device sees it.
#pragma once

#include <cstdint>

#include "backends/gpu/attention/plan.h"
#include "backends/gpu/numbers.h"

namespace oarlock::gpu::attention {

template <class T>
struct List {
  OARLOCK_DEVICE const T& operator[](int64_t place) const { return data[place]; }

  const T* data;
  int64_t size;
};

/// A Plan, on the device.
using PlanView = PlanOf<List>;

/// The pattern's runs and, if there is a bias, for each the pairs before it in its head.
struct Places {
  const int64_t* offsets;
  const KeyRun* runs;
  const int64_t* pairs_before;
};

/// The indices from `first` up to, and without, `end`.
struct alignas(8) Range {
  [[nodiscard]] OARLOCK_DEVICE bool holds(int32_t index) const {
    return first <= index && index < end;
  }
  [[nodiscard]] OARLOCK_DEVICE bool covers(Range other) const {
    return first <= other.first && other.end <= end;
  }
  /// An empty one must be {0, 0}.
  [[nodiscard]] OARLOCK_DEVICE bool meets(Range other) const {
    return first < other.end && other.first < end;
  }
  [[nodiscard]] OARLOCK_DEVICE bool is_empty() const { return end <= first; }
  [[nodiscard]] OARLOCK_DEVICE Range within(Range other) const {
    return {larger(first, other.first), smaller(end, other.end)};
  }

  int32_t first;
  int32_t end;
};

/// Each query's keys, by key_range and `causal` together.
struct Ranges {
  [[nodiscard]] OARLOCK_DEVICE Range of(int64_t batch, int64_t query) const {
    return data[(batches > 1 ? batch * queries : 0) + query];
  }

  const Range* data = nullptr;
  int64_t batches = 1;
  int64_t queries = 0;
};

/// How many of the run's keys are below this one.
OARLOCK_DEVICE int32_t keys_below(const KeyRun& run, int32_t key) {
  return key <= run.start ? 0 : smaller(run.count, (key - run.start - 1) / run.step + 1);
}

/// The columns that some rows have between them, as a part of a plan's list.
struct SharedList {
  int64_t first;
  int32_t columns;
  /// As a Task's.
  int32_t in_range;
};

/// The blocks that each group of `span` queries chose.
struct ChosenLists {
  const SharedList* lists;
  const int32_t* starts;
  /// Null if a group is one query. Each query has `joined` of the bits.
  const uint64_t* masks;
  /// For each query, whether it has an index past the last block.
  const bool* is_bad;
  int32_t mask_words;
  int32_t block_size;
  int32_t span;
  int32_t joined;
};

/// All that there is of them.
struct Pairs {
  Places pattern;
  ChosenLists chosen;
  Ranges ranges;
  int32_t keys;
};

/// Gives a query's keys as runs, one at a time. Some may be empty.
class RunReader {
 public:
  /// `head` counts through the heads that have pairs of their own.
  OARLOCK_DEVICE RunReader(const Pairs& pairs, int64_t batch, int64_t head, int64_t queries,
                           int32_t query)
      : pairs_(pairs),
        range_(pairs.ranges.data == nullptr ? Range{0, pairs.keys}
                                            : pairs.ranges.of(batch, query)) {
    if (const ChosenLists& chosen = pairs.chosen; chosen.lists != nullptr) {
      const SharedList list =
          chosen.lists[head * ceil_div(queries, chosen.span) + query / chosen.span];
      next_ = list.first;
      end_ = next_ + ceil_div<int64_t>(list.columns, chosen.block_size);
      bit_ = query % chosen.span * chosen.joined;
    } else if (pairs.pattern.offsets != nullptr) {
      next_ = pairs.pattern.offsets[head * queries + query];
      end_ = pairs.pattern.offsets[head * queries + query + 1];
    }
  }

  /// Returns false once none is left.
  OARLOCK_DEVICE bool read(KeyRun& run) {
    if (next_ == end_) return false;
    run = {0, pairs_.keys, 1};
    if (const ChosenLists& chosen = pairs_.chosen; chosen.lists != nullptr) {
      const bool is_own =
          chosen.masks == nullptr ||
          (chosen.masks[next_ * chosen.mask_words + bit_ / kMaskRows] >> bit_ % kMaskRows & 1) != 0;
      run = {chosen.starts[next_], is_own ? chosen.block_size : 0, 1};
    } else if (pairs_.pattern.offsets != nullptr) {
      run = pairs_.pattern.runs[next_];
    }
    ++next_;
    const int32_t skipped = keys_below(run, range_.first);
    run.count = keys_below(run, range_.end) - skipped;
    if (run.count > 0) run.start += skipped * run.step;
    return true;
  }

 private:
  const Pairs& pairs_;
  Range range_;
  int64_t next_ = 0;
  int64_t end_ = 1;
  int bit_ = 0;
};

}  // namespace oarlock::gpu::attention
