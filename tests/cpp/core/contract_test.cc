#include <array>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

class Contracts : public ::testing::Test {
 protected:
  const Registry& ops_ = load_library(CONTRACTS_LIBRARY);
  const std::vector<double> values_{1, 2, 4, 8, 16, 32};
  const TensorView three_{values_.data(), {3}};
};

TEST_F(Contracts, BatchDimensionsBroadcast) {
  const TensorView rows(values_.data(), {2, 1, 2});
  const Tensor y = ops_.call("dot", {{rows, TensorView(values_, {3, 2})}, {}})[0];
  EXPECT_EQ(y.shape(), (Dims{2, 3}));
  EXPECT_THAT(to_vector<double>(y), ElementsAre(5, 20, 80, 20, 80, 320));
  const Arguments unequal{{rows.with_layout({2, 2}, {2, 1}), TensorView(values_, {3, 2})}, {}};
  EXPECT_THAT([&] { return ops_.call("dot", unequal); },
              Fails<ValueError>("a is [2, 2] and b is [3, 2], whose batch dimensions do not"));
}

TEST_F(Contracts, AnOutputMayHaveAValueForEachPairOfAPattern) {
  const Arguments arguments{{three_, three_, Pattern::causal(3)}, {}};
  EXPECT_EQ(infer_outputs(ops_.find("differences"), arguments)[0].shape, Dims{6});
  EXPECT_THAT(to_vector<double>(ops_.call("differences", arguments)[0]),
              ElementsAre(0, 1, 0, 3, 2, 0));
}

TEST_F(Contracts, AnUnwantedOutputTakesNoPlaceWhetherOrNotTheKernelSkipsIt) {
  Arguments arguments{{values_, three_, three_, Pattern::causal(3)}, {}, {"dy"}};
  EXPECT_THAT(to_vector<double>(ops_.call("differences_backward", arguments).at(0)),
              ElementsAre(1, 6, 56));
  arguments.unwanted = {"dx"};
  std::vector<double> dy(3);
  ops_.call("differences_backward", arguments, std::array{MutableTensorView(dy)});
  EXPECT_THAT(dy, ElementsAre(-11, -20, -32));
  arguments.unwanted = {"dz"};
  EXPECT_THAT([&] { return ops_.call("differences_backward", arguments); },
              Fails<ValueError>("dz is unwanted, but is none of its outputs"));
}

TEST_F(Contracts, OnlyAnOperandThatSaysSoMayBeSparseOrANumber) {
  const Csr sparse{AnyArray(three_)};
  EXPECT_THAT(
      [&] {
        return ops_.evaluate("square", {{sparse}, {}});
      },
      Fails<TypeError>("square: x is a CSR array, but must be a dense one"));
  EXPECT_THAT(
      [&] {
        return ops_.evaluate("square", {{2.0}, {}});
      },
      Fails<TypeError>("square: x is a number, but must be an array"));
  EXPECT_THAT(
      [&] {
        return registry().call("multiply", {{sparse, 2.0}, {}});
      },
      Fails<TypeError>("a result is sparse"));
}

TEST_F(Contracts, EvaluateTakesEveryOperator) {
  const AnyArray y = registry().evaluate("inverse", {{TensorView(&values_[2], {1, 1})}, {}})[0];
  EXPECT_EQ(y.to_dense().values<double>()[0], 0.25);
  std::vector<double> x{2, 3};
  ops_.evaluate("square", {{x}, {}}, std::array{AnyArray(x)});
  EXPECT_THAT(x, ElementsAre(4, 9));
}

}  // namespace
}  // namespace oarlock::test
