#include "core/plan_cache.h"

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "base/parallel.h"
#include "fixtures.h"

namespace oarlock::test {
namespace {

constexpr PlanCache::Key kKey{"number", {}};
constexpr int kCrowd = 16;

/// What each of a crowd of threads finds, if the first `failures` tries to make the plan throw.
std::vector<int> race_for_plan(int failures) {
  PlanCache cache;
  std::atomic<int> arrived{0};
  std::atomic<int> tries{0};
  const auto make = [&] {
    const int own = ++tries;
    while (arrived < kCrowd) {
      std::this_thread::yield();
    }
    parallel_for(4, 4, [](int64_t) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
    if (own <= failures) throw std::runtime_error("interrupted");
    return own;
  };
  std::vector<int> found(kCrowd);
  std::vector<std::thread> threads;
  threads.reserve(kCrowd);
  for (int& own : found) {
    threads.emplace_back([&] {
      ++arrived;
      try {
        own = cache.find_or_make<int>(kKey, make);
      } catch (const std::runtime_error&) {
        own = 0;
      }
    });
  }
  for (std::thread& thread : threads) {
    thread.join();
  }
  EXPECT_EQ(tries, failures + 1);
  return found;
}

TEST(PlanCache, ThreadsThatMissTogetherMakeOnePlan) {
  EXPECT_THAT(race_for_plan(0), ::testing::Each(1));
}

TEST(PlanCache, AWaitingThreadTakesOverFromOneThatThrows) {
  const std::vector<int> found = race_for_plan(2);
  EXPECT_EQ(std::ranges::count(found, 0), 2);
  EXPECT_EQ(std::ranges::count(found, 3), kCrowd - 2);
}

TEST(PlanCache, AThreadDoesNotWaitForItself) {
  PlanCache cache;
  const auto make = [&] { return cache.find_or_make<int>(kKey, [] { return 1; }) + 1; };
  EXPECT_EQ(cache.find_or_make<int>(kKey, make), 1);
}

#if defined(__linux__)
TEST(PlanCache, AChildDoesNotWaitForItsParentsThread) {
  PlanCache cache;
  std::atomic<int> stage{0};
  std::thread maker([&] {
    cache.find_or_make<int>(kKey, [&] {
      stage = 1;
      stage.notify_one();
      stage.wait(1);
      return 1;
    });
  });
  stage.wait(0);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(cache.find_or_make<int>(kKey, [] { return 7; }));
  }
  stage = 2;
  stage.notify_one();
  maker.join();
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 7);
}
#endif

}  // namespace
}  // namespace oarlock::test
