#include "base/parallel.h"

#include <atomic>
#include <cfenv>
#include <thread>

#include "base/interrupts.h"
#include "fixtures.h"

namespace oarlock::test {
namespace {

/// Returns once `count` threads are in it, so a test that passes it ran on that many.
void meet(std::atomic<int>& arrived, int count) {
  ++arrived;
  while (arrived < count) {
    std::this_thread::yield();
  }
}

TEST(Parallel, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 8}) {
    for (const int tasks : {0, 1, 7, 1000}) {
      std::vector<std::atomic<int>> runs(tasks);
      parallel_for(tasks, threads, [&](int64_t task) { ++runs[task]; });
      EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), tasks);
    }
  }
}

TEST(Parallel, ThrowsTheLowestTasksError) {
  for (int round = 0; round < 50; ++round) {
    const auto task = [](int64_t index) {
      if (index % 100 == 37) throw ValueError("task " + std::to_string(index) + ".");
    };
    EXPECT_THAT([&] { parallel_for(1000, 4, task); }, Fails<ValueError>("task 37."));
  }
}

TEST(Parallel, ATaskMayItselfRunInParallel) {
  std::atomic<int> runs = 0;
  parallel_for(8, 4, [&](int64_t) { parallel_for(8, 4, [&](int64_t) { ++runs; }); });
  EXPECT_EQ(runs, 64);
}

TEST(Parallel, TasksRoundToNearestWhateverTheCallerDoes) {
  volatile float tiny = 1e-20F;
  for (const int threads : {1, 3}) {
    std::atomic<int> arrived = 0;
    std::vector<float> sums(threads);
    std::fesetround(FE_UPWARD);
    parallel_for(threads, threads, [&](int64_t task) {
      meet(arrived, threads);
      sums[task] = 1 + tiny;
    });
    const volatile float callers_sum = 1 + tiny;
    std::fesetround(FE_TONEAREST);
    EXPECT_THAT(sums, ::testing::Each(1.0F));
    EXPECT_GT(callers_sum, 1);
  }
}

class InterruptsAtOnce final : public Interrupts {
  bool ask_host() override { return true; }
};

TEST(Parallel, AnInterruptEndsTheTasks) {
  for (const int threads : {1, 3}) {
    InterruptsAtOnce interrupts;
    const ScopedInterrupts scope(&interrupts);
    EXPECT_THROW(parallel_for(int64_t{1} << 60, threads, [](int64_t) {}), Interrupted);
  }
}

TEST(Parallel, AnIdleCallerPassesAnInterruptOnToAHelper) {
  InterruptsAtOnce interrupts;
  const ScopedInterrupts scope(&interrupts);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> arrived = 0;
  const auto task = [&](int64_t) {
    meet(arrived, 2);
    while (std::this_thread::get_id() != caller) {
      stop_if_interrupted();
    }
  };
  EXPECT_THROW(parallel_for(2, 2, task), Interrupted);
}

TEST(Parallel, SmallJobsStayOnOneThread) {
  const Threads threads(8);
  EXPECT_EQ(threads_for(1000), 1);
  EXPECT_EQ(threads_for(1e9), 8);
}

}  // namespace
}  // namespace oarlock::test
