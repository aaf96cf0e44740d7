#include <limits>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::HasSubstr;

TEST(Check, EveryTunedKernelAgreesWithTheReference) {
  std::vector<Backend> tuned = registry().backends();
  tuned.pop_back();
  const std::vector<CheckResult> results = check_backends(tuned);
  EXPECT_EQ(results.size(), 4 * tuned.size());
  for (const CheckResult& result : results) {
    EXPECT_EQ(result.failure, "") << result.op << ", " << to_string(result.dtype) << ", "
                                  << result.backend;
    EXPECT_GT(result.cases, 100);
  }
}

/// The right forward kernel, followed by a fault.
template <void (*kFault)(const KernelCall&)>
Backend faulty() {
  const auto run = [](const KernelCall& call) {
    registry().backends().front().kernels.front().run(call);
    if (call.outputs[0].size() > 0) kFault(call);
  };
  return {.name = "faulty", .kernels = {{"sparse_attention", kFloat32, run}}};
}

void drift(const KernelCall& call) {
  *call.outputs[0].data<float>() += 1e-5F;
}

void give_nan(const KernelCall& call) {
  *call.outputs[0].data<float>() = std::numeric_limits<float>::quiet_NaN();
}

void overrun_a_row(const KernelCall& call) {
  const MutableTensorView& out = call.outputs[0];
  if (out.strides()[2] > out.shape()[3]) out.data<float>()[out.shape()[3]] = 0;
}

void change_an_input(const KernelCall& call) {
  *const_cast<float*>(std::get<TensorView>(call.arguments.inputs[0]).data<float>()) = 7;
}

TEST(Check, CatchesWrongKernels) {
  const std::vector<CheckResult> results = check_backends(
      {faulty<drift>(), faulty<give_nan>(), faulty<overrun_a_row>(), faulty<change_an_input>()});
  ASSERT_EQ(results.size(), 4);
  EXPECT_THAT(results[0].failure, HasSubstr("out[0, 0, 0, 0] is"));
  EXPECT_THAT(results[1].failure, HasSubstr("is nan"));
  EXPECT_THAT(results[2].failure, HasSubstr("memory beside out was written"));
  EXPECT_THAT(results[3].failure, HasSubstr("an input was changed"));
}

}  // namespace
}  // namespace oarlock::test
