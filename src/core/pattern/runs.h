// Cutting runs of keys, and writing keys as runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "oarlock/pattern.h"

namespace oarlock {

/// How many of the run's keys are below `key`.
inline int32_t count_below(const KeyRun& run, int64_t key) {
  if (key <= run.start) return 0;
  if (key > run.last()) return run.count;
  return ceil_div(static_cast<int32_t>(key - run.start), run.step);
}

/// Removes the first `count` keys from the run, and returns them.
inline KeyRun take_front(KeyRun& run, int32_t count) {
  const KeyRun front{run.start, count, run.step};
  run.count -= count;
  if (run.count > 0) run.start += count * run.step;
  return front;
}

/// The keys from `first` up to, and without, `end`.
inline KeyRun clip(KeyRun run, int64_t first, int64_t end) {
  run.count = count_below(run, end);
  take_front(run, count_below(run, first));
  return run;
}

/// Appends one row's keys to a list of runs. The runs depend only on the keys, not on how they
/// were handed over, so equal patterns are stored alike and give the same bits.
class RunWriter {
 public:
  explicit RunWriter(std::vector<KeyRun>& runs) : runs_(runs) {}

  void add_key(int32_t key) {
    const int32_t gap = key - last_;
    last_ = key;
    if (open_.count > 0 && gap > 0 && (open_.count == 1 || gap == open_.step)) {
      open_.step = gap;
      ++open_.count;
    } else if (open_.count == 2 && gap == 1) {
      // Any two keys make a run, but the second belongs with the stretch that it starts.
      runs_.push_back({open_.start, 1, 1});
      open_ = {key - 1, 2, 1};
    } else {
      end_row();
      open_ = {key, 1, 1};
    }
  }

  /// Takes constant time, however long the run.
  void add_run(KeyRun run) {
    while (run.count > 0 && !continues_with(run)) {
      add_key(take_front(run, 1).start);
    }
    if (run.count == 0) return;
    open_.count += run.count;
    last_ = run.last();
  }

  void add_range(int64_t first, int64_t end) {
    if (first < end) add_run({static_cast<int32_t>(first), static_cast<int32_t>(end - first), 1});
  }

  /// The keys must rise.
  void add_keys(std::span<const int32_t> keys) {
    for (auto next = keys.begin(); next != keys.end();) {
      add_key(*next++);
      if (open_.count < 3) continue;
      const auto last = std::adjacent_find(
          next - 1, keys.end(), [this](int32_t a, int32_t b) { return b - a != open_.step; });
      const auto stop = last == keys.end() ? last : last + 1;
      open_.count += static_cast<int32_t>(stop - next);
      last_ = open_.last();
      next = stop;
    }
  }

  /// A whole row, as another RunWriter wrote it.
  void copy_row(std::span<const KeyRun> runs) {
    for (const KeyRun& run : runs) {
      runs_.push_back(run);
    }
  }

  /// Makes the list whole. Later keys start a new row.
  void end_row() {
    if (open_.count > 0) runs_.push_back(open_);
    open_ = {};
  }

 private:
  [[nodiscard]] bool continues_with(const KeyRun& run) const {
    return open_.count > 1 && open_.step == run.step && run.start - last_ == run.step;
  }

  std::vector<KeyRun>& runs_;
  KeyRun open_;
  int32_t last_ = 0;
};

}  // namespace oarlock
