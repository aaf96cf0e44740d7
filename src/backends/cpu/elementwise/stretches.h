// Sharing a CSR matrix among threads in even stretches, which may start and end within rows.
#pragma once

#include "backends/cpu/elementwise/job.h"
#include "base/arithmetic.h"
#include "base/parallel.h"

namespace oarlock::cpu::elementwise {

struct Stretch {
  [[nodiscard]] int count() const { return static_cast<int>(to.entry - from.entry); }
  /// How many rows end in it.
  [[nodiscard]] int whole_rows() const { return static_cast<int>(to.row - from.row); }
  /// With the one that goes on after it, if there is one.
  [[nodiscard]] int rows(const sparse::Compressed& pattern) const {
    return whole_rows() + (to.row < pattern.rows ? 1 : 0);
  }

  /// Writes where each of those rows ends, counting from the first entry.
  void find_row_ends(const sparse::Compressed& pattern, int32_t* ends) const {
    pattern.offsets.visit([ends, first = from, rows = whole_rows()](const auto* offsets) {
      for (int row = 0; row < rows; ++row) {
        ends[row] = static_cast<int32_t>(offsets[first.row + row + 1] - first.entry);
      }
    });
    ends[whole_rows()] = count();
  }

  /// Writes where its whole rows end in a new result. `ends` count from the result's entry `first`.
  void set_row_ends(const AnyArray& result, const int32_t* ends, int64_t first) const {
    const auto write = [=, rows = whole_rows()]<class Index>(Index* offsets) {
      for (int row = 0; row < rows; ++row) {
        offsets[row] = static_cast<Index>(first + ends[row]);
      }
    };
    const Strip offsets = Strip(result.offsets()).from(from.row + 1);
    if (offsets.dtype == kInt32) return write(static_cast<int32_t*>(offsets.writable()));
    write(static_cast<int64_t*>(offsets.writable()));
  }

  sparse::Cut from;
  sparse::Cut to;
};

/// Each has at most kStretch entries and whole rows together.
inline int64_t stretch_count(const sparse::Compressed& pattern) {
  return ceil_div(pattern.weight(pattern.rows), kStretch);
}

/// One thread's end of the queue of a pattern's stretches.
class StretchQueue {
 public:
  StretchQueue(const sparse::Compressed& pattern, TaskQueue& tasks)
      : pattern_(pattern), tasks_(tasks) {}

  bool take() {
    if (!tasks_.take(tasks_per_page(int64_t{4} * kStretch))) return false;
    stretch_.from = cut_at(pattern_, number() * kStretch, stretch_.to);
    stretch_.to = cut_at(pattern_, (number() + 1) * kStretch, stretch_.from);
    return true;
  }
  [[nodiscard]] int64_t number() const { return tasks_.task(); }
  [[nodiscard]] const Stretch& stretch() const { return stretch_; }

 private:
  const sparse::Compressed& pattern_;
  TaskQueue& tasks_;
  Stretch stretch_;
};

template <class Worker>
void share_stretches(const sparse::Compressed& pattern, const Worker& worker) {
  const int threads = threads_for(2 * static_cast<double>(pattern.weight(pattern.rows)));
  parallel_workers(stretch_count(pattern), threads, [&](TaskQueue& tasks) {
    StretchQueue queue(pattern, tasks);
    worker(queue);
  });
}

}  // namespace oarlock::cpu::elementwise
