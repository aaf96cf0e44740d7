#include <atomic>
#include <thread>

#include "fixtures.h"

namespace oarlock::test {
namespace {

/// Runs the work on the caller's thread alone, and notes how many threads were asked for.
class CountingExecutor : public Executor {
 public:
  void run(int threads, const std::function<void()>& work) override {
    most_threads = std::max(most_threads, threads);
    work();
  }

  int most_threads = 0;
};

TEST(Runtime, TheBestBackendIsTheInstructionSet) {
  EXPECT_EQ(registry().backends().front().name, instruction_set());
  EXPECT_EQ(registry().backends().back().name, "reference");
}

TEST(Runtime, RefusesASenselessThreadCount) {
  EXPECT_THAT([] { set_num_threads(0); }, Fails<ValueError>("count is 0"));
  EXPECT_THAT([] { set_num_threads(kMaxThreads + 1); }, Fails<ValueError>("from 1 to 4096"));
}

TEST(Runtime, AHostCanReplaceThePool) {
  const Threads threads(4);
  const Pattern pattern = Pattern::window(600, 40);
  const std::string expected = bits_of(attend(registry(), pattern, 2));
  CountingExecutor host;
  set_executor(&host);
  const std::string got = bits_of(attend(registry(), pattern, 2));
  set_executor(nullptr);
  EXPECT_EQ(host.most_threads, 4);
  EXPECT_TRUE(got == expected);
}

TEST(Runtime, OneQueryAgainstALongCacheUsesAllThreads) {
  const Threads threads(8);
  const Tensor q = random_floats({1, 16}, 0);
  const Tensor k = random_floats({50'000, 16}, 1);
  const Pattern pattern = Pattern::causal({1, 50'000});
  CountingExecutor host;
  set_executor(&host);
  sparse_attention(q, k, k, pattern);
  set_executor(nullptr);
  EXPECT_EQ(host.most_threads, 8);
}

TEST(Runtime, ManyCallersMayShareAPatternThatIsNotYetPlanned) {
  const Threads threads(3);
  const auto make = [] { return Pattern::window(300, 30) | random_pattern({300, 300}, 2); };
  const std::string expected = bits_of(attend(registry(), make(), 2));
  const Pattern shared = make();
  std::atomic<int> right = 0;
  std::vector<std::thread> callers(8);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int call = 0; call < 3; ++call) {
        set_num_threads(call + 2);
        right += bits_of(attend(registry(), shared, 2)) == expected ? 1 : 0;
      }
    });
  }
  for (std::thread& caller : callers) {
    caller.join();
  }
  EXPECT_EQ(right, 24);
}

}  // namespace
}  // namespace oarlock::test
