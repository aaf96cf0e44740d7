#include <array>
#include <cfenv>
#include <cstdlib>
#include <limits>
#include <thread>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

class Features : public ::testing::Test {
 protected:
  const Registry& ops_ = load_library(FEATURES_LIBRARY);
  std::vector<float> values_{1, -2, 3, -4, 5, -6};
  const TensorView matrix_{values_, {3, 2}};
};

TEST(Library, LoadsOneThatIsWrittenInC) {
  // The checks of other platforms pass one from another compiler.
  const char* given = std::getenv("OARLOCK_TEST_PLAIN_LIBRARY");
  const char* path = given != nullptr ? given : PLAIN_LIBRARY;
  const Registry& ops = load_library(path);
  EXPECT_EQ(&ops, &load_library(path));
  std::vector<int32_t> x{1, -2};
  const Arguments arguments{{TensorView(x)}, {}};
  EXPECT_THAT(to_vector<int32_t>(ops.call("negate", arguments)[0]), ElementsAre(-1, 2));
  x[1] = std::numeric_limits<int32_t>::min();
  EXPECT_THAT([&] { return ops.call("negate", arguments); },
              Fails<ValueError>("negate: x is too small"));
}

TEST(Library, LeavesTheFloatingPointModeAsItWas) {
  load_library(ROUNDS_UPWARD_LIBRARY);
  EXPECT_EQ(std::fegetround(), FE_TONEAREST);
  const volatile float tiny = 1e-20F;
  EXPECT_EQ(1 + tiny, 1);
}

TEST(Library, SaysWhyAFileDoesNotLoad) {
  EXPECT_THAT([] { load_library("absent.so"); },
              Fails<BuildError>("absent.so: there is no such file"));
  EXPECT_THAT([] { load_library(PLAIN_SOURCE); }, Fails<BuildError>("plain.c: "));
}

TEST_F(Features, ListsGoInAndComeOut) {
  const TensorList parts{{matrix_, TensorView(values_.data(), {1, 2}, {0, 2})}};
  const std::vector<Tensor> joined = ops_.call("concat", {{parts}, {}});
  EXPECT_THAT(to_vector<float>(joined[0]), ElementsAre(1, -2, 3, -4, 5, -6, 1, 3));
  EXPECT_THAT(to_vector<int64_t>(joined[1]), ElementsAre(3, 4));
  const std::vector<Tensor> split = ops_.call("concat_backward", {{joined[0], parts}, {}});
  ASSERT_EQ(split.size(), 2);
  EXPECT_THAT(to_vector<float>(split[1]), ElementsAre(1, 3));
}

TEST_F(Features, AnOutputLikeAnAbsentInputTakesNoPlace) {
  EXPECT_TRUE(ops_.call("affine_backward", {{matrix_, Input()}, {}}).empty());
}

TEST_F(Features, AttributesTakeTheirDefaultsAndAreHeldToTheirTypes) {
  Arguments arguments{{}, std::vector<Attribute>(8)};
  arguments.attributes[2] = 2;
  arguments.attributes[7] = std::vector<std::string>{"x"};
  EXPECT_EQ(bits_of(ops_.call("echo", arguments)), "1 (1;0;) 3 (1;2;) 2 () it's (x;) ");
  arguments.attributes[1] = 2.5;
  EXPECT_THAT([&] { return ops_.call("echo", arguments); },
              Fails<TypeError>("echo: count is 2.5, but must be an integer"));
}

TEST_F(Features, ShapesAreInferredWithoutReadingValues) {
  const TensorView remote(this, 0, {Device::Kind::kCuda}, kFloat32, {4, 5, 6}, {30, 6, 1});
  const TensorType ruled = infer_outputs(ops_.find("sizes_without"), {{remote}, {1}})[0];
  EXPECT_TRUE(ruled.shape == (Dims{4, 6}) && ruled.dtype == dtype_of<uint8_t>() && !ruled.is_open);
  const TensorType open = infer_outputs(ops_.find("positives"), {{remote}, {}})[0];
  EXPECT_TRUE(open.shape == Dims{-1} && open.is_open);
  EXPECT_THAT(
      [&] {
        return ops_.call("positives", {{remote}, {}});
      },
      Fails<DeviceError>("x is on cuda:0, which lacks this operator for float32; it runs on cpu"));
}

TEST_F(Features, AGivenOutputMayHaveGapsUnlessItsShapeIsOpen) {
  const std::vector<float> gain{10, 100};
  std::vector<float> y(9);
  ops_.call("affine", {{matrix_, TensorView(gain), Input()}, {}},
            std::array{MutableTensorView(y.data(), {3, 2}, {3, 1})});
  EXPECT_THAT(y, ElementsAre(10, -200, 0, 30, -400, 0, 50, -600, 0));
  EXPECT_THAT(
      [&] {
        ops_.call("positives", {{matrix_}, {}}, std::array{MutableTensorView(y)});
      },
      Fails<TypeError>("y's shape depends on the data"));
  EXPECT_THAT(to_vector<float>(ops_.call("positives", {{matrix_}, {}})[0]), ElementsAre(1, 3, 5));
}

TEST_F(Features, ParallelLoopsCutAlikeAndReportTheLowestFailure) {
  const Threads threads(3);
  const auto caller = [this] {
    EXPECT_THAT(to_vector<int64_t>(ops_.call("pieces", {{}, {7, 3, Attribute()}})[0]),
                ElementsAre(0, 0, 0, 3, 3, 3, 6));
    EXPECT_THAT(
        [&] {
          return ops_.call("pieces", {{}, {900, 2, 101}});
        },
        Fails<TypeError>("pieces: the piece at 102 fails"));
  };
  std::thread other(caller);
  caller();
  other.join();
}

TEST_F(Features, WhatAKernelThrowsKeepsItsKindAndText) {
  const auto misbehave = [this](const char* how) {
    return [this, how] { return ops_.call("misbehave", {{matrix_}, {how}}); };
  };
  EXPECT_THAT(misbehave("value"), Fails<ValueError>("misbehave: n is 3, and 0.25 is a float32"));
  EXPECT_THAT(misbehave("literal"), Fails<Error>("misbehave: plain text"));
  EXPECT_THAT(misbehave("scratch"), Fails<MemoryError>("misbehave: cannot allocate"));
  EXPECT_THAT(misbehave("nothing"), Fails<Error>("the kernel did not make y"));
}

}  // namespace
}  // namespace oarlock::test
