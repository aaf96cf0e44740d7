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

/// What the check says of the reference's linear layer, if each output then goes through kFault.
template <float (*kFault)(float), bool kOnlyInInt8 = false>
std::string failure_with() {
  const auto run = [](const KernelCall& call) {
    static const Registry reference = registry().only("reference");
    const MutableTensorView& y = call.outputs[0];
    reference.call("linear", call.arguments, call.outputs);
    const auto& compute = std::get<std::string>(call.arguments.attributes[1]);
    if (y.rank() != 2 || (kOnlyInInt8 && compute != "int8")) return;
    for (int64_t row = 0; row < y.shape()[0]; ++row) {
      float* const values = y.data<float>() + row * y.strides()[0];
      std::transform(values, values + y.shape()[1], values, kFault);
    }
  };
  return check_backends({{.name = "faulty", .kernels = {{"linear", kFloat32, run}}}}).at(0).failure;
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float nan_for_infinity(float value) {
  return value == kInfinity ? std::numeric_limits<float>::quiet_NaN() : value;
}

float infinity_for_nan(float value) {
  return std::isnan(value) ? std::numeric_limits<float>::infinity() : value;
}

float other_infinity(float value) {
  return value == kInfinity ? -value : value;
}

TEST(Check, TellsNanAndEachInfinityApart) {
  EXPECT_THAT(failure_with<nan_for_infinity>(), HasSubstr("is nan, but should be inf"));
  EXPECT_THAT(failure_with<other_infinity>(), HasSubstr("is -inf, but should be inf"));
  EXPECT_THAT(failure_with<infinity_for_nan>(), HasSubstr("is inf, but should be"));
  EXPECT_THAT((failure_with<infinity_for_nan, true>()), ::testing::StartsWith("int8, "));
}

float drift_if_tiny(float value) {
  return std::abs(value) < 1e-9F ? value * 1.0001F : value;
}

TEST(Check, JudgesASmallRowByItsOwnSize) {
  EXPECT_THAT(failure_with<drift_if_tiny>(), ::testing::StartsWith("float, x [7, 20]"));
}

}  // namespace
}  // namespace oarlock::test
