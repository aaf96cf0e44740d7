#include <array>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

class RegistryTest : public ::testing::Test {
 protected:
  void scale_into(const TensorView& x, const MutableTensorView& y) const {
    scaling_.call("scale", {{x}, {2.0}}, std::array{y});
  }

  const Registry& scaling_ = load_library(CONTRACTS_LIBRARY);
  std::vector<float> x_{1, 2, 3, 4};
  std::vector<float> y_{0, 0, 0, 0};
};

TEST_F(RegistryTest, OutputsLeaveOutWhatTheFirstInputDoes) {
  const Tensor y = scaling_.call("scale", {{TensorView(x_)}, {2.0}})[0];
  EXPECT_EQ(y.shape(), Dims{4});
  EXPECT_THAT(to_vector<float>(y), ElementsAre(2, 4, 6, 8));
}

TEST_F(RegistryTest, ShapesAreInferredWithoutReadingValues) {
  const TensorView remote(this, 0, {Device::Kind::kOpenCl, 0}, kFloat32, {9, 3}, {3, 1});
  const Arguments arguments{{remote}, {2.0}};
  EXPECT_EQ(infer_outputs(scaling_.find("scale"), arguments)[0].shape, (Dims{9, 3}));
  EXPECT_THAT([&] { return scaling_.call("scale", arguments); },
              Fails<DeviceError>("scale: x is on opencl:0"));
}

TEST_F(RegistryTest, NamesWhatIsWrongWithACall) {
  const std::vector<float> five(5);
  EXPECT_THAT([&] { return scaling_.find("scales"); },
              Fails<ValueError>("no operator 'scales', only scale, "));
  EXPECT_THAT([&] { return scaling_.only("gpu"); },
              Fails<ValueError>("no back end 'gpu', only cpu"));
  EXPECT_THAT([&] { return scaling_.call("scale", {}); }, Fails<TypeError>("takes 1 inputs"));
  EXPECT_THAT(
      [&] {
        return scaling_.call("scale", {{Input()}, {2.0}});
      },
      Fails<TypeError>("x is missing"));
  EXPECT_THAT(
      [&] {
        return scaling_.call("scale", {{TensorView(five)}, {2.0}});
      },
      Fails<ValueError>("is 5, above the limit of 4"));
}

TEST_F(RegistryTest, AGivenOutputMayHaveAnyStrides) {
  scale_into({x_, {2, 2}}, {y_.data(), {2, 2}, {1, 2}});
  EXPECT_THAT(y_, ElementsAre(2, 6, 4, 8));
  scale_into({x_, {2, 2}}, {y_.data() + 2, {2, 2}, {-2, 1}});
  EXPECT_THAT(y_, ElementsAre(6, 8, 2, 4));
}

TEST_F(RegistryTest, AGivenOutputMayTakeTurnsWithAnInput) {
  scale_into({x_.data(), {2, 1}, {2, 1}}, {x_.data() + 1, {2, 1}, {2, 1}});
  EXPECT_THAT(x_, ElementsAre(1, 2, 3, 6));
}

TEST_F(RegistryTest, AGivenOutputMustFitAndStandAlone) {
  std::vector<double> doubles(4);
  EXPECT_THAT(
      [&] {
        scale_into(x_, {y_, {2, 2}});
      },
      Fails<ValueError>("y is [2, 2], but must be [4]"));
  EXPECT_THAT([&] { scale_into(x_, doubles); },
              Fails<TypeError>("y is float64, but must be float32"));
  EXPECT_THAT([&] { scale_into(x_, x_); }, Fails<ValueError>("y shares memory with x"));
  EXPECT_THAT(
      [&] {
        scale_into({x_.data(), {3}}, {x_.data() + 1, {3}});
      },
      Fails<ValueError>("shares memory"));
  EXPECT_THAT(
      [&] {
        scale_into({x_, {2, 2}}, {y_.data(), {2, 2}, {1, 1}});
      },
      Fails<ValueError>("overlap"));
  EXPECT_THAT(x_, ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace oarlock::test
