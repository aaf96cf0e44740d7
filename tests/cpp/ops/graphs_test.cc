// The typed calls for sparse products, attention's weights and attention along edges.
#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

TEST(Products, ProductsSumsAndGradients) {
  const std::vector<int> offsets{0, 1, 3};
  const std::vector<int> columns{2, 1, 0};
  const std::vector<float> values{5, 6, 7};
  const std::vector<float> powers{1, 10, 100};
  const Csr a(offsets, columns, values, {2, 3});
  const TensorView two(powers.data(), {2});
  EXPECT_THAT(to_vector<float>(matmul(a, powers)), ElementsAre(500, 67));
  EXPECT_THAT(to_vector<float>(matmul(two, a)), ElementsAre(70, 60, 5));
  EXPECT_THAT(to_vector<float>(sum(a, -1)), ElementsAre(5, 13));
  EXPECT_THAT(to_vector<float>(sum(a)), ElementsAre(18));
  const TensorView column(powers.data(), {2, 1});
  const TensorView row(powers, {1, 3});
  EXPECT_THAT(to_vector<float>(sampled_matmul(a, column, row).to_dense()),
              ElementsAre(0, 0, 100, 10, 100, 0));

  const auto [da, db] = matmul_backward(two, a, powers);
  EXPECT_THAT(to_vector<float>(da.to_dense()), ElementsAre(0, 0, 100, 10, 100, 0));
  EXPECT_THAT(to_vector<float>(db.to_dense()), ElementsAre(70, 60, 5));
  EXPECT_THAT(to_vector<float>(sampled_matmul_backward(a, a, column, row).da.to_dense()),
              ElementsAre(500, 67));
  EXPECT_THAT(to_vector<float>(sum_backward(two, a, 1).to_dense()),
              ElementsAre(0, 0, 1, 10, 10, 0));
}

TEST(AttentionWeights, TheyFollowThePatternAndRefuseDropout) {
  const std::vector<float> numbers{0, 4, 8};
  const TensorView x(numbers.data(), {2, 1});
  const Pattern pattern = Pattern::causal(2);
  const AttentionOptions options{.scale = 0, .bias = TensorView(numbers.data(), {3}, {0})};
  EXPECT_THAT(to_vector<float>(attention_weights(x, x, pattern, options)),
              ElementsAre(1, 0.5, 0.5));
  const AttentionWeightsGradients gradients =
      attention_weights_backward(numbers, x, x, pattern, options, {.bias = true});
  EXPECT_THAT(to_vector<float>(gradients.dbias.value()), ElementsAre(0, -1, 1));
  const auto drop = [&] { return attention_weights(x, x, pattern, {.dropout = 0.5}); };
  EXPECT_THAT(drop, Fails<ValueError>("dropout is 0.5, but must be 0"));
}

TEST(EdgeAttention, ARepeatedEdgeCountsEachTime) {
  const std::vector<float> numbers{4, 8};
  const std::vector<float> ones(4, 1);
  const std::vector<int> ends{0, 0, 1, 0, 1, 1, 1, 1};
  const TensorView x(numbers, {2, 1, 1});
  const TensorView edges(ends, {2, 4});
  const EdgeOptions options{.scale = 0, .gains = TensorView(ones, {4, 1})};
  const auto [out, weights] = edge_attention(x, x, x, edges, options);
  EXPECT_THAT(to_vector<float>(out), ElementsAre(0, 5));
  const EdgeGradients gradients = edge_attention_backward(x, x, x, x, weights, edges, options);
  EXPECT_THAT(to_vector<float>(gradients.dv), ElementsAre(6, 2));
  EXPECT_THAT(to_vector<float>(gradients.dgains.value()), ElementsAre(8, 8, 16, 8));
  EXPECT_FALSE(gradients.dkey_map.has_value());
}

}  // namespace
}  // namespace oarlock::test
