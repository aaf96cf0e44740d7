#include <cmath>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

std::vector<double> doubles_of(const Tensor& tensor) {
  return {tensor.values<double>().begin(), tensor.values<double>().end()};
}

TEST(Factors, SolveTakesAVectorAndGivesEachMatrixAVerdict) {
  const std::vector<double> a{1, 2, 2, 2, 3, 6, 1, 2};
  const std::vector<double> b{5, 6};
  const auto [x, info] = solve_ex({a, {2, 2, 2}}, b);
  EXPECT_EQ(x.shape(), (Dims{2, 2}));
  EXPECT_EQ(x.values<double>()[1], 2);
  EXPECT_TRUE(std::isnan(x.values<double>()[2]));
  EXPECT_EQ(info.values<int32_t>()[1], 2);
  EXPECT_THROW(solve({a, {2, 2, 2}}, b), SingularMatrixError);

  const TensorView first(a.data(), {2, 2});
  const TensorView column(b, {2, 1});
  const auto [da, db] = solve_backward(column, first, solve(first, column));
  EXPECT_THAT(doubles_of(db), ElementsAre(1, 2));
  EXPECT_THAT(doubles_of(da), ElementsAre(-1, -2, -2, -4));
}

TEST(Factors, DeterminantsAndTheirGradients) {
  const std::vector<double> entries{1, 2, 2, 2, 3, 6, 1, 2};
  const TensorView a(entries, {2, 2, 2});
  const std::vector<double> grad{1, 0};
  EXPECT_THAT(doubles_of(det(a)), ElementsAre(-2, 0));
  EXPECT_THAT(doubles_of(slogdet(a).sign), ElementsAre(-1, 0));
  EXPECT_DOUBLE_EQ(slogdet(a).logabsdet.values<double>()[0], std::log(2));
  EXPECT_THAT(doubles_of(det_backward(grad, a)), ElementsAre(2, -2, -2, 1, 0, 0, 0, 0));
  EXPECT_THAT(doubles_of(slogdet_backward(grad, a)), ElementsAre(-1, 1, 1, -0.5, 0, 0, 0, 0));
}

TEST(Factors, CholeskyReadsTheLowerTriangle) {
  const std::vector<double> entries{4, -99, 2, 5};
  const std::vector<double> grad{4, 0, 0, 0};
  const Tensor factor = cholesky({entries, {2, 2}});
  EXPECT_THAT(doubles_of(factor), ElementsAre(2, 0, 1, 2));
  EXPECT_THAT(doubles_of(cholesky_backward({grad, {2, 2}}, factor)), ElementsAre(1, 0, 0, 0));
  EXPECT_EQ(cholesky_ex({grad, {2, 2}}).info.values<int32_t>()[0], 2);
}

}  // namespace
}  // namespace oarlock::test
