// Wrong kernels, which the check must catch.
#include <cmath>
#include <limits>

#include "core/call.h"
#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::HasSubstr;

MutableTensorView first_output(Call& call) {
  return call.memory(call.results[0]);
}

/// The right forward kernel, followed by a fault.
template <void (*kFault)(Call&)>
Backend faulty() {
  const auto run = [](Call& call) {
    static const Registry baseline = registry().only("baseline");
    baseline.backends()[0].kernels[0].run(call);
    if (first_output(call).size() > 0) kFault(call);
  };
  return {.name = "faulty", .kernels = {{"sparse_attention", kFloat32, run}}};
}

void drift(Call& call) {
  *first_output(call).data<float>() += 1e-5F;
}

void give_nan(Call& call) {
  *first_output(call).data<float>() = std::numeric_limits<float>::quiet_NaN();
}

void overrun_a_row(Call& call) {
  const MutableTensorView out = first_output(call);
  if (out.strides()[2] > out.shape()[3]) out.data<float>()[out.shape()[3]] = 0;
}

void change_an_input(Call& call) {
  *const_cast<float*>(call.input("q").data<float>()) = 7;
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
  const auto run = [](Call& call) {
    static const Registry reference = registry().only("reference");
    reference.call("linear", call.arguments, std::array{call.output("y")});
    if (first_output(call).size() > 0) first_output(call).data<BFloat16>()->bits ^= 1;
  };
  const Backend faulty{.name = "faulty", .kernels = {{"linear", kBFloat16, run}}};
  EXPECT_THAT(check_backends({faulty}).at(0).failure, ::testing::StartsWith("float, x [1, 9]"));
}

TEST(Check, HoldsExactModesToTheLastBit) {
  const auto run = [](Call& call) {
    static const Registry reference = registry().only("reference");
    reference.call("linear", call.arguments, std::array{call.output("y")});
    if (first_output(call).size() == 0) return;
    float& first = *first_output(call).data<float>();
    first = std::nextafter(first, 0.0F);
  };
  const Backend faulty{.name = "faulty", .kernels = {{"linear", kFloat32, run}}};
  EXPECT_THAT(check_backends({faulty}).at(0).failure, ::testing::StartsWith("int8, "));
}

/// What the check says of the reference's linear layer, if each output then goes through kFault.
template <float (*kFault)(float), bool kOnlyInInt8 = false>
std::string failure_with() {
  const auto run = [](Call& call) {
    static const Registry reference = registry().only("reference");
    const MutableTensorView y = first_output(call);
    reference.call("linear", call.arguments, std::array{call.output("y")});
    const auto compute = call.attribute<std::string>("compute");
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

TEST(Check, TriesEachOutputThatAKernelCanSkip) {
  const auto run = [](Call& call) {
    static const Registry baseline = registry().only("baseline");
    const auto is_own = [](const Kernel& kernel) { return kernel.op == "linear_backward"; };
    std::ranges::find_if(baseline.backends()[0].kernels, is_own)->run(call);
    if (!call.has("dw") && call.output("dbias").size() > 0)
      *call.output("dbias").data<float>() += 1;
  };
  const Backend faulty{.name = "faulty",
                       .kernels = {{"linear_backward", kFloat32, run, {"dw=None"}}}};
  EXPECT_THAT(check_backends({faulty}).at(0).failure, HasSubstr("without dw, dbias[0] is"));
}

}  // namespace
}  // namespace oarlock::test
