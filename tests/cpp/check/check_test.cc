#include <cmath>
#include <limits>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::HasSubstr;

TEST(Check, EveryTunedKernelAgreesWithTheReference) {
  std::vector<Backend> tuned = registry().backends();
  std::erase_if(tuned, [](const Backend& backend) {
    return backend.name == "reference" || backend.device != Device::Kind::kCpu;
  });
  const std::vector<CheckResult> results = check_backends(tuned);
  size_t kernels = 0;
  for (const Backend& backend : tuned) {
    kernels += backend.kernels.size();
  }
  EXPECT_EQ(results.size(), kernels);
  EXPECT_GE(kernels, 8);
  for (const CheckResult& result : results) {
    EXPECT_EQ(result.failure, "") << result.op << ", " << to_string(result.dtype) << ", "
                                  << result.backend;
    EXPECT_GT(result.cases, result.dtype.bits == 16 ? 70 : 100);
  }
}

/// The right forward kernel, followed by a fault.
template <void (*kFault)(const KernelCall&)>
Backend faulty() {
  const auto run = [](const KernelCall& call) {
    static const Registry baseline = registry().only("baseline");
    baseline.backends()[0].kernels[0].run(call);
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

TEST(Check, AllowsAHalfOnlyOneRounding) {
  const auto run = [](const KernelCall& call) {
    static const Registry reference = registry().only("reference");
    reference.call("linear", call.arguments, call.outputs);
    if (call.outputs[0].size() > 0) call.outputs[0].data<BFloat16>()->bits ^= 1;
  };
  const Backend faulty{.name = "faulty", .kernels = {{"linear", kBFloat16, run}}};
  EXPECT_THAT(check_backends({faulty}).at(0).failure, ::testing::StartsWith("float, x [1, 9]"));
}

TEST(Check, HoldsExactModesToTheLastBit) {
  const auto run = [](const KernelCall& call) {
    static const Registry reference = registry().only("reference");
    reference.call("linear", call.arguments, call.outputs);
    if (call.outputs[0].size() == 0) return;
    float& first = *call.outputs[0].data<float>();
    first = std::nextafter(first, 0.0F);
  };
  const Backend faulty{.name = "faulty", .kernels = {{"linear", kFloat32, run}}};
  EXPECT_THAT(check_backends({faulty}).at(0).failure, ::testing::StartsWith("int8, "));
}

}  // namespace
}  // namespace oarlock::test
