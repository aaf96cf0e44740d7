#include "base/parallel.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/float_modes.h"
#include "base/interrupts.h"
#include "base/thread_pool.h"
#include "oarlock/runtime.h"

namespace oarlock {
namespace {

// Some ten microseconds: less than this is done before another thread could start on it.
constexpr double kCyclesPerThread = 40'000;

// Neighbouring tasks tend to touch neighbouring memory.
constexpr int64_t kPlainTasksInARow = 16;

std::atomic<Executor*> host_executor{nullptr};

// Reading the clock for each of many tiny tasks would show.
constexpr int64_t kMicrosecondsPerPoll = 1000;
constexpr int kMostTasksPerPoll = 64;

// Only the caller can ask its host about an interrupt, so it waits for the others here, where it
// goes on asking, and not in the executor.
class Workers {
 public:
  void enter() { ++working_; }

  void leave() {
    if (--working_ > 0 || !is_awaited_) return;
    const std::lock_guard lock(mutex_);
    left_.notify_one();
  }

  void await(Interrupts& interrupts) {
    const auto have_left = [this] { return working_ == 0; };
    if (spin_until(have_left, kWaitAwake)) return;
    is_awaited_ = true;
    while (!interrupts.must_stop()) {
      std::unique_lock lock(mutex_);
      if (left_.wait_for(lock, Interrupts::kAskEvery, have_left)) return;
    }
  }

 private:
  // Being woken is then a small share of the wait.
  static constexpr std::chrono::milliseconds kWaitAwake{2};

  std::atomic<int> working_{0};
  std::atomic<bool> is_awaited_{false};
  std::mutex mutex_;
  std::condition_variable left_;
};

}  // namespace

void stop_if_interrupted() {
  Interrupts* interrupts = Interrupts::current();
  if (interrupts != nullptr && interrupts->must_stop()) throw Interrupted();
}

void TaskQueue::poll() {
  stop_if_interrupted();
  const int64_t now =
      std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  const bool are_tiny = now - std::exchange(last_poll_microseconds_, now) < kMicrosecondsPerPoll;
  tasks_per_poll_ = are_tiny ? std::min(2 * tasks_per_poll_, kMostTasksPerPoll) : 1;
  tasks_to_next_poll_ = tasks_per_poll_;
}

bool TaskQueue::take(int64_t in_a_row) {
  if (count_ > 1 && --tasks_to_next_poll_ == 0) poll();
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

int threads_for(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, num_threads()));
}

void parallel_workers(int64_t tasks, int threads, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  std::atomic<int64_t> next{0};
  if (threads == 1 || tasks == 1) {
    const StandardFloatModes modes;
    TaskQueue queue(next, tasks, 1);
    return worker(queue);
  }

  Interrupts* const interrupts = Interrupts::current();
  const std::thread::id caller = std::this_thread::get_id();
  Workers workers;
  std::mutex error_mutex;
  std::exception_ptr error;
  int64_t failed_task = 0;
  Executor* host = ScopedExecutor::current();
  if (host == nullptr) host = host_executor;
  Executor& executor = host != nullptr ? *host : thread_pool();
  executor.run(static_cast<int>(std::min<int64_t>(threads, tasks)), [&] {
    const StandardFloatModes modes;
    const ScopedInterrupts shared(interrupts);
    workers.enter();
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
    workers.leave();
    if (interrupts != nullptr && std::this_thread::get_id() == caller) workers.await(*interrupts);
  });
  stop_if_interrupted();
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
