// Where pairs lie in Pattern::to_csr()'s columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/pattern/storage.h"

namespace oarlock {

/// Finds the places of one row's keys. It is quickest for keys that rise from call to call.
class RowPlaces {
 public:
  RowPlaces() = default;
  RowPlaces(const PatternStorage& pattern, const std::vector<int64_t>& pairs_before, int64_t head,
            int64_t query)
      : RowPlaces(pattern.table(), pairs_before, head * pattern.queries, query) {}

  [[nodiscard]] int64_t first() const { return pairs_before_[0] - in_earlier_heads_; }
  [[nodiscard]] int64_t count() const { return pairs_before_[runs_.size()] - pairs_before_[0]; }

  /// Calls visit(first, place, count) for the keys of `wanted` that the row has: from its key
  /// number `first` on, `count` of them lie side by side from `place` on.
  template <class Visit>
  [[gnu::always_inline]] void find(KeyRun wanted, const Visit& visit) {
    const int32_t last = wanted.last();
    for (seek(wanted.start); next_ < runs_.size() && runs_[next_].start <= last; ++next_) {
      const KeyRun run = runs_[next_];
      const int64_t place = pairs_before_[next_] - in_earlier_heads_;
      if (wanted.step == 1 && (run.step == 1 || run.count == 1)) {
        const int32_t start = std::max(run.start, wanted.start);
        visit(start - wanted.start, place + (start - run.start),
              std::min(run.last(), last) - start + 1);
      } else {
        find_spaced(wanted, run, place, visit);
      }
      if (run.last() > last) break;
    }
  }

 private:
  RowPlaces(const RunTable& table, const std::vector<int64_t>& pairs_before, int64_t first_row,
            int64_t query)
      : runs_(table.row(first_row + query)),
        pairs_before_(&pairs_before[runs_.data() - table.first_run]),
        in_earlier_heads_(pairs_before[table.offsets[first_row]]) {}

  /// Goes to the first run that reaches this key.
  [[gnu::always_inline]] void seek(int32_t key) {
    const auto is_short = [key](const KeyRun& run) { return run.last() < key; };
    const auto next = runs_.begin() + static_cast<std::ptrdiff_t>(next_);
    if (next_ > 0 && !is_short(next[-1])) {
      next_ = std::partition_point(runs_.begin(), next, is_short) - runs_.begin();
    } else if (next != runs_.end() && is_short(*next)) {
      next_ = std::partition_point(next + 1, runs_.end(), is_short) - runs_.begin();
    }
  }

  template <class Visit>
  [[gnu::always_inline]] static void find_spaced(KeyRun wanted, KeyRun run, int64_t place,
                                                 const Visit& visit) {
    const KeyRun own = clip(run, wanted.start, int64_t{wanted.last()} + 1);
    place += count_below(run, wanted.start);
    const int32_t together = own.step == wanted.step ? own.count : 1;
    for (int32_t done = 0; done < own.count; done += together) {
      const int32_t gap = own.start + done * own.step - wanted.start;
      if (gap % wanted.step == 0) visit(gap / wanted.step, place + done, together);
    }
  }

  std::span<const KeyRun> runs_;
  const int64_t* pairs_before_ = nullptr;
  int64_t in_earlier_heads_ = 0;
  size_t next_ = 0;
};

}  // namespace oarlock
