#include "base/parallel.h"

#include <atomic>
#include <cfenv>
#include <thread>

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

TEST(Parallel, HelpersUseTheCallersRoundingMode) {
  const auto modes_seen = [] {
    std::atomic<int> arrived = 0;
    std::vector<int> modes(3);
    parallel_for(3, 3, [&](int64_t task) {
      meet(arrived, 3);
      modes[task] = std::fegetround();
    });
    return modes;
  };
  EXPECT_THAT(modes_seen(), ::testing::Each(FE_TONEAREST));
  std::fesetround(FE_UPWARD);
  EXPECT_THAT(modes_seen(), ::testing::Each(FE_UPWARD));
  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(modes_seen(), ::testing::Each(FE_TONEAREST));
}

TEST(Parallel, SmallJobsStayOnOneThread) {
  const Threads threads(8);
  EXPECT_EQ(threads_for(1000), 1);
  EXPECT_EQ(threads_for(1e9), 8);
}

}  // namespace
}  // namespace oarlock::test
