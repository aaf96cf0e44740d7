#include "base/parallel.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <mutex>
#include <utility>

#include "base/thread_pool.h"
#include "oarlock/runtime.h"

namespace oarlock {
namespace {

// Some ten microseconds: less than this is done before another thread could start on it.
constexpr double kCyclesPerThread = 40'000;

// Neighbouring tasks tend to touch neighbouring memory.
constexpr int64_t kPlainTasksInARow = 16;

std::atomic<Executor*> host_executor{nullptr};
thread_local Executor* scoped_executor = nullptr;

// Lends a thread the caller's rounding and flush-to-zero modes, or results would depend on which
// thread took which task.
class BorrowedFloatModes {
 public:
  explicit BorrowedFloatModes(const std::fenv_t& modes) {
    std::fegetenv(&own_);
    std::fesetenv(&modes);
  }
  BorrowedFloatModes(const BorrowedFloatModes&) = delete;
  BorrowedFloatModes& operator=(const BorrowedFloatModes&) = delete;
  ~BorrowedFloatModes() { std::fesetenv(&own_); }

 private:
  std::fenv_t own_{};
};

}  // namespace

bool TaskQueue::take(int64_t in_a_row) {
  if (++task_ < held_end_) return true;
  const int64_t left = count_ - next_.load(std::memory_order_relaxed);
  const int64_t taken = std::max<int64_t>(std::min(left / (2 * threads_), in_a_row), 1);
  task_ = next_.fetch_add(taken, std::memory_order_relaxed);
  held_end_ = std::min(task_ + taken, count_);
  return task_ < count_;
}

void set_executor(Executor* executor) {
  host_executor = executor;
}

ScopedExecutor::ScopedExecutor(Executor* executor)
    : outer_(std::exchange(scoped_executor, executor)) {}

ScopedExecutor::~ScopedExecutor() {
  scoped_executor = outer_;
}

int threads_for(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, num_threads()));
}

void parallel_workers(int64_t tasks, int threads, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  std::atomic<int64_t> next{0};
  if (threads == 1 || tasks == 1) {
    TaskQueue queue(next, tasks, 1);
    return worker(queue);
  }

  std::fenv_t modes{};
  std::fegetenv(&modes);
  std::mutex error_mutex;
  std::exception_ptr error;
  int64_t failed_task = 0;
  Executor* host = scoped_executor != nullptr ? scoped_executor : host_executor.load();
  Executor& executor = host != nullptr ? *host : thread_pool();
  executor.run(static_cast<int>(std::min<int64_t>(threads, tasks)), [&] {
    const BorrowedFloatModes borrowed(modes);
    TaskQueue queue(next, tasks, threads);
    try {
      worker(queue);
    } catch (...) {
      next = tasks;
      const std::lock_guard lock(error_mutex);
      if (!error || queue.task() < failed_task) {
        error = std::current_exception();
        failed_task = queue.task();
      }
    }
  });
  if (error) std::rethrow_exception(error);
}

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t)>& task) {
  parallel_workers(tasks, threads, [&task](TaskQueue& queue) {
    while (queue.take(kPlainTasksInARow)) {
      task(queue.task());
    }
  });
}

}  // namespace oarlock
