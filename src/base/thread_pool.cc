#include "base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace oarlock {
namespace {

// About what waking a thread costs. It bridges calls made back to back, and no longer pause.
constexpr std::chrono::microseconds kSpinTime{100};

// The caller always works on its own job, so a job ends even if no helper ever comes to it.
class ThreadPool final : public Executor {
 public:
  void run(int threads, const std::function<void()>& work) override {
    Job job{.work = work, .wanted = threads - 1};
    post(job);
    work();
    withdraw(job);
  }

 private:
  struct Job {
    const std::function<void()>& work;
    int wanted;
    std::atomic<int> helping{0};
  };

  void post(Job& job) {
    const int wanted = job.wanted;
    if (wanted < 1) return;
    {
      const std::lock_guard lock(mutex_);
      grow(wanted);
      open_jobs_.push_back(&job);
      has_jobs_ = true;
    }
    for (int helper = 0; helper < wanted; ++helper) {
      posted_.notify_one();
    }
  }

  void withdraw(Job& job) {
    std::unique_lock lock(mutex_);
    close(job);
    lock.unlock();
    const auto done = [&job] { return job.helping == 0; };
    if (spin_until(done, kSpinTime)) return;
    lock.lock();
    finished_.wait(lock, done);
  }

  void close(Job& job) {
    std::erase(open_jobs_, &job);
    has_jobs_ = !open_jobs_.empty();
  }

  void grow(int helpers) {
    try {
      for (; helpers_ < helpers; ++helpers_) {
        std::thread([this] { help(); }).detach();
      }
    } catch (const std::exception&) {
      // The system has no more threads to give. Those that exist do all the work.
    }
  }

  [[noreturn]] void help() {
    // A thread's first throw allocates, and aborts if it cannot. So set that up before any job.
    [[maybe_unused]] const volatile int none = std::uncaught_exceptions();
    const auto has_jobs = [this] { return has_jobs_.load(); };
    while (true) {
      spin_until(has_jobs, kSpinTime);
      std::unique_lock lock(mutex_);
      posted_.wait(lock, has_jobs);
      Job& job = *open_jobs_.front();
      ++job.helping;
      if (--job.wanted == 0) close(job);
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helping == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_jobs_{false};
  int helpers_ = 0;
};

// Never destroyed: the process may exit while a call runs, and a forked child inherits the pool's
// locks in whatever state they were, without its threads.
std::atomic<ThreadPool*> current_pool{nullptr};

}  // namespace

Executor& thread_pool() {
  if (ThreadPool* pool = current_pool.load()) return *pool;
#if !defined(_WIN32)
  // Doing this twice is harmless, and a once-only guard could itself be held across a fork.
  pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
#endif
  auto fresh = std::make_unique<ThreadPool>();
  ThreadPool* other = nullptr;
  return current_pool.compare_exchange_strong(other, fresh.get()) ? *fresh.release() : *other;
}

}  // namespace oarlock
