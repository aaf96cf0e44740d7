#include <cstdlib>

#include "fixtures.h"

namespace oarlock::test {
namespace {

int fewest_cases(const CheckResult& result) {
  const bool is_half = result.dtype.bits == 16;
  if (result.op.starts_with("selected_attention")) return is_half ? 14 : 50;
  if (result.op == "top_keys") return 40;
  if (result.op.starts_with("attention_weights")) return is_half ? 20 : 40;
  if (result.op.starts_with("edge_attention")) return is_half ? 30 : 60;
  if (result.op.starts_with("matmul")) return 90;
  if (result.op.starts_with("sampled_matmul") || result.op.starts_with("sum")) return 40;
  for (const char* factoring : {"solve", "det", "slogdet", "cholesky"}) {
    if (result.op.starts_with(factoring)) return 30;
  }
  return is_half ? 70 : 100;
}

TEST(Check, EveryTunedKernelAgreesWithTheReference) {
  std::vector<Backend> tuned = registry().backends();
  std::erase_if(tuned, [](const Backend& backend) {
    return backend.name == "reference" || backend.device != Device::Kind::kCpu;
  });
  // For a run that adds one instruction set to those that another run has checked.
  const bool best_alone = std::getenv("OARLOCK_TEST_BEST_ALONE") != nullptr;
  if (best_alone) tuned.resize(1);
  const std::vector<CheckResult> results = check_backends(tuned);
  size_t kernels = 0;
  for (const Backend& backend : tuned) {
    kernels += backend.kernels.size();
  }
  EXPECT_EQ(results.size(), kernels);
  EXPECT_GE(kernels, best_alone ? 4 : 8);
  for (const CheckResult& result : results) {
    EXPECT_EQ(result.failure, "") << result.op << ", " << to_string(result.dtype) << ", "
                                  << result.backend;
    // Or else a built-in option would fall to the slow reference.
    EXPECT_TRUE(result.declined == 0 || result.backend != "baseline") << result.op;
    EXPECT_GT(result.cases, fewest_cases(result)) << result.op;
  }
}

}  // namespace
}  // namespace oarlock::test
