// Answers known in advance, on every back end and on the reference itself.
#include <array>
#include <cmath>
#include <limits>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;
using Floats = std::vector<float>;

class Attention : public OnEachBackend {
 protected:
  /// out, lse, and the gradients for a `grad` of ones. Rows have two values.
  std::vector<Floats> run(const Floats& q, const Floats& k, const Floats& v, const Pattern& pattern,
                          const Input& key_mask = {}) const {
    const auto rows = [](const Floats& values) {
      return TensorView(values, {std::ssize(values) / 2, 2});
    };
    Arguments arguments{{rows(q), rows(k), rows(v), pattern, key_mask}, {Attribute()}};
    const std::vector<Tensor> forward = backend_.call("sparse_attention", arguments);
    const Floats ones(q.size(), 1);
    arguments.inputs.insert(arguments.inputs.end(), {rows(ones), forward[0], forward[1], {}});
    const std::vector<Tensor> backward = backend_.call("sparse_attention_backward", arguments);
    return {to_vector<float>(forward[0]), to_vector<float>(forward[1]),
            to_vector<float>(backward[0]), to_vector<float>(backward[1]),
            to_vector<float>(backward[2])};
  }

  const Floats x_{0, 1, 2, 3, 0, 1, 2, 3};
};

Pattern csr(const std::vector<int>& offsets, const std::vector<int>& columns) {
  return Pattern::from_csr(offsets, columns, std::ssize(offsets) - 1);
}

TEST_P(Attention, TwoBlocksOfTwo) {
  const Floats expected{1.6088594F, 2.6088595F, 1.9983027F, 2.9983027F,
                        1.6088594F, 2.6088595F, 1.9983027F, 2.9983027F};
  EXPECT_THAT(run(x_, x_, x_, csr({0, 2, 4, 6, 8}, {0, 1, 0, 1, 2, 3, 2, 3}))[0],
              Pointwise(FloatNear(1e-6F), expected));
}

TEST_P(Attention, KeyMaskHidesKeys) {
  const std::array mask{1, 1, 1, 0};
  const Floats expected{0, 1, 1.9983027F, 2.9983027F, 0, 1, 0, 1};
  EXPECT_THAT(run(x_, x_, x_, csr({0, 1, 3, 5, 7}, {0, 0, 1, 2, 3, 2, 3}), TensorView(mask))[0],
              Pointwise(FloatNear(1e-6F), expected));
}

TEST_P(Attention, EmptyRowGivesZeros) {
  const Floats zeros(4);
  const auto results = run(zeros, zeros, {1, 2, 3, 4}, csr({0, 2, 2}, {0, 1}));
  EXPECT_THAT(results[0], ElementsAre(2, 3, 0, 0));
  EXPECT_THAT(results[1], ElementsAre(FloatNear(std::log(2.0F), 1e-7F),
                                      -std::numeric_limits<float>::infinity()));
  EXPECT_THAT(results[2], Each(0));
  EXPECT_THAT(results[3], Each(0));
  EXPECT_THAT(results[4], Each(FloatNear(0.5F, 1e-6F)));
}

TEST_P(Attention, NanInAnUnusedKeyChangesNothing) {
  Floats spoiled = x_;
  spoiled[2] = spoiled[3] = std::numeric_limits<float>::quiet_NaN();
  const Pattern skipping = csr({0, 1, 3, 5, 7}, {0, 0, 2, 2, 3, 0, 3});
  EXPECT_EQ(run(x_, spoiled, spoiled, skipping), run(x_, x_, x_, skipping));
  const std::array mask{true, false, true, true};
  EXPECT_EQ(run(x_, spoiled, spoiled, Pattern::causal(4), TensorView(mask)),
            run(x_, x_, x_, Pattern::causal(4), TensorView(mask)));
}

TEST_P(Attention, ALargeScaleDoesNotOverflowQ) {
  const Floats q{1e30F};
  const Floats k{1e-30F};
  const TensorView key(k, {1, 1});
  const Arguments arguments{{TensorView(q, {1, 1}), key, key, Pattern::causal(1), {}}, {0x1p40}};
  EXPECT_EQ(to_vector<float>(backend_.call("sparse_attention", arguments)[0]), k);
}

TEST_P(Attention, HugeScoresPickTheLargest) {
  for (const float size : {1e2F, 1e15F}) {
    const Floats q{size, 0, -size, 0};
    const auto results = run(q, q, {1, 2, 3, 4}, Pattern::window(2, 1, 1));
    EXPECT_THAT(results[0], ElementsAre(1, 2, 3, 4));
    for (const Floats& result : results) {
      EXPECT_THAT(result, Each(::testing::Truly([](float value) { return std::isfinite(value); })));
    }
  }
}

TEST_P(Attention, EqualHugeScoresShareTheirRow) {
  for (const float size : {1e4F, -1e9F, 1e30F}) {
    const Floats q{size, 0, size, 0};
    const auto results = run(q, {1, 0, 1, 0}, {1, 2, 3, 4}, Pattern::causal(2));
    EXPECT_THAT(results[4], Pointwise(FloatNear(1e-6F), Floats{1.5F, 1.5F, 0.5F, 0.5F}));
  }
}

INSTANTIATE_TEST_SUITE_P(, Attention, ::testing::ValuesIn(OnEachBackend::names("sparse_attention")),
                         OnEachBackend::name_of);

TEST(AttentionInterface, TheGradientOfLseIsTheMeanKey) {
  const Floats q{0, 0};
  const Floats k{1, 3};
  const TensorView queries(q, {2, 1});
  const TensorView keys(k, {2, 1});
  const Pattern pattern = csr({0, 2, 2}, {0, 1});
  const auto [out, lse] = sparse_attention(queries, keys, keys, pattern);
  const Floats grad_lse{5, 7};
  const Tensor dq =
      sparse_attention_backward(queries, queries, keys, keys, out, lse, pattern, {}, grad_lse).dq;
  EXPECT_THAT(to_vector<float>(dq), ElementsAre(FloatNear(10, 1e-5F), 0));
}

TEST(AttentionInterface, WritesIntoSlicesOfOneBuffer) {
  const Pattern pattern = Pattern::causal(40);
  const Tensor x = random_floats({2, 40, 8}, 0);
  const AttentionOptions options{.scale = 0.25};
  const auto [out, lse] = sparse_attention(x, x, x, pattern, options);
  const Tensor own_out(kFloat32, out.shape());
  const Tensor own_lse(kFloat32, lse.shape());
  sparse_attention_into({own_out, own_lse}, x, x, x, pattern, options);
  EXPECT_TRUE(bits_of({own_out, own_lse}) == bits_of({out, lse}));

  Floats packed(size_t{40} * 3 * 2 * 8);
  const auto slice = [&](int64_t which) {
    return MutableTensorView(packed.data() + which * 16, {2, 40, 8}, {8, 48, 1});
  };
  sparse_attention_backward_into({slice(0), slice(1), slice(2)}, x, x, x, x, out, lse, pattern,
                                 options);
  const auto [dq, dk, dv] = sparse_attention_backward(x, x, x, x, out, lse, pattern, options);
  const std::array expected{dq, dk, dv};
  for (size_t at = 0; at < packed.size(); ++at) {
    ASSERT_EQ(packed[at],
              expected[at / 16 % 3].values<float>()[at / 8 % 2 * 320 + at / 48 * 8 + at % 8]);
  }
}

}  // namespace
}  // namespace oarlock::test
