// Sharing numbered tasks among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "base/arithmetic.h"
#include "base/scoped.h"

namespace oarlock {

/// Throws Interrupted if the call is to stop. TaskQueue does so between tasks, so this is for work
/// that can take a tenth of a second in one piece. It costs about as much as reading the clock.
void stop_if_interrupted();

/// One thread's end of a queue of tasks, which are handed out in rising order.
class TaskQueue {
 public:
  TaskQueue(std::atomic<int64_t>& next, int64_t count, int threads)
      : next_(next), count_(count), threads_(threads) {}

  /// Takes a task, if any is left. While plenty are, it reserves up to `in_a_row` at a time.
  bool take(int64_t in_a_row = 1);
  [[nodiscard]] int64_t task() const { return task_; }
  /// Whether task() + 1 will be this thread's too.
  [[nodiscard]] bool holds_next() const { return task_ + 1 < held_end_; }

 private:
  void poll();

  std::atomic<int64_t>& next_;
  int64_t count_;
  int64_t threads_;
  int64_t task_ = -1;
  int64_t held_end_ = 0;
  int tasks_to_next_poll_ = 2;
  int tasks_per_poll_ = 1;
  int64_t last_poll_microseconds_ = 0;
};

class Executor;

/// While it lives, the work that this thread starts runs on `executor`, unless that is null.
using ScopedExecutor = Scoped<Executor>;

/// How many threads are worth waking for a job of about this many CPU cycles.
int threads_for(double cycles);

/// Runs `worker` on up to `threads` threads. Each sets up its scratch, then takes tasks until none
/// is left. If tasks throw, the error is that of the lowest one, whatever the timing.
/// Every thread has the standard floating-point modes meanwhile.
void parallel_workers(int64_t tasks, int threads, const std::function<void(TaskQueue&)>& worker);

/// Runs `task` for each number below `tasks`.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t)>& task);

/// Cuts the numbers below `count` into parts of `each`, and runs work(first, end) for each part.
template <class Work>
void parallel_parts(int64_t count, int64_t each, int threads, const Work& work) {
  parallel_for(ceil_div(count, each), threads,
               [&](int64_t part) { work(part * each, std::min((part + 1) * each, count)); });
}

}  // namespace oarlock
