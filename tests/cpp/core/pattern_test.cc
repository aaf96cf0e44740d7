#include <array>
#include <functional>

#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

Pattern from_rule(Extent shape, const std::function<bool(int64_t, int64_t)>& attends) {
  const Tensor mask(kBool, {shape.queries, shape.keys});
  for (int64_t flat = 0; flat < mask.size(); ++flat) {
    mask.data<bool>()[flat] = attends(flat / shape.keys, flat % shape.keys);
  }
  return Pattern::from_mask(mask);
}

TEST(Pattern, AWindowFollowsItsFormula) {
  for (const Extent shape : {Extent(9), Extent(4, 13), Extent(13, 4), Extent(0, 3), Extent(3, 0)}) {
    for (const int64_t dilation : {1, 2, 5, 100}) {
      const auto attends = [&](int64_t query, int64_t key) {
        const int64_t gap = key - (query + shape.keys - shape.queries);
        return gap % dilation == 0 && gap / dilation >= -3 && gap / dilation <= 2;
      };
      EXPECT_EQ(Pattern::window(shape, 3, 2, dilation), from_rule(shape, attends));
    }
  }
}

TEST(Pattern, SetAlgebraMatchesMasks) {
  const std::array tokens{3, 4, 20};
  const std::array lengths{7, 0, 23};
  const std::vector<Pattern> all = {Pattern::causal(30),
                                    Pattern::window(30, 9, 9, 2),
                                    Pattern::window(30, 9, 2, 3),
                                    Pattern::window(30, 2, 9, 4),
                                    Pattern::global_tokens(30, tokens),
                                    Pattern::documents(lengths),
                                    random_pattern({30, 30}, 20),
                                    random_pattern({30, 30}, 80)};
  for (const Pattern& a : all) {
    for (const Pattern& b : all) {
      const std::vector<bool> in_a = to_vector<bool>(a.to_mask());
      const std::vector<bool> in_b = to_vector<bool>(b.to_mask());
      EXPECT_EQ(a | b, from_rule(30, [&](int64_t i, int64_t j) {
                  return in_a[i * 30 + j] || in_b[i * 30 + j];
                }));
      EXPECT_EQ(a & b, from_rule(30, [&](int64_t i, int64_t j) {
                  return in_a[i * 30 + j] && in_b[i * 30 + j];
                }));
    }
  }
}

TEST(Pattern, RunsOfAnyTwoStepsIntersect) {
  constexpr int kKeys = 500;
  const auto make = [](int start, int step) {
    const std::array offsets{0, 1};
    const std::array run{start, (kKeys - 1 - start) / step + 1, step};
    return Pattern::from_runs(offsets, {run, {1, 3}}, {1, kKeys});
  };
  for (int a = 1; a <= 12; ++a) {
    for (int b = 1; b <= 12; ++b) {
      for (const int start : {0, 1, 2, 3, 4, 5, 450}) {
        EXPECT_EQ(make(0, a) & make(start, b), from_rule({1, kKeys}, [&](int64_t, int64_t key) {
                    return key % a == 0 && key >= start && (key - start) % b == 0;
                  }));
      }
    }
  }
}

TEST(Pattern, RulesTakeAFewRunsForEachRow) {
  constexpr int64_t kLength = 20'000;
  const std::array first{0};
  const std::array lengths{5'000, 15'000};
  const Pattern pattern =
      (Pattern::window(kLength, 4'000, 0, 2) | Pattern::global_tokens(kLength, first)) &
      Pattern::causal(kLength) & Pattern::documents(lengths);
  EXPECT_LE(pattern.runs().shape()[0], 2 * kLength);
  EXPECT_EQ(Pattern::causal(kLength).nnz(), kLength * (kLength + 1) / 2);
}

TEST(Pattern, OrderAndRepeatsDoNotMatter) {
  const std::vector<int64_t> offsets{0, 4, 5};
  const std::vector<int32_t> columns{900, 2, 900, 1, 0, -7};
  const Pattern pattern = Pattern::from_csr(offsets, columns, {2, 1000});
  const auto [clean_offsets, clean_columns] = pattern.to_csr();
  EXPECT_THAT(to_vector<int64_t>(clean_offsets), ElementsAre(0, 3, 4));
  EXPECT_THAT(to_vector<int32_t>(clean_columns), ElementsAre(1, 2, 900, 0));
  const std::vector<uint8_t> queries{1, 0, 0, 0, 1};
  const std::vector<int16_t> keys{0, 900, 1, 2, 0};
  EXPECT_EQ(Pattern::from_edges(queries, keys, {2, 1000}), pattern);
}

TEST(Pattern, ItsRunsRemakeIt) {
  const Pattern pattern = random_pattern({2, 3, 20, 40}, 40);
  EXPECT_EQ(Pattern::from_runs(pattern.run_offsets(), pattern.runs(), pattern.shape()), pattern);
}

TEST(Pattern, BadRunsAreRefused) {
  const auto make = [](const std::vector<int>& runs) {
    const std::array offsets{0, 2};
    return [=] { return Pattern::from_runs(offsets, {runs, {2, 3}}, {1, 10}); };
  };
  EXPECT_EQ(make({0, 2, 1, 5, 2, 4})().nnz(), 4);
  EXPECT_THAT(make({0, 2, 1, 5, 2, 5}), Fails<ValueError>("runs[1] is [5, 2, 5]"));
  EXPECT_THAT(make({0, 2, 1, 1, 1, 1}), Fails<ValueError>("runs[1] is [1, 1, 1]"));
  EXPECT_THAT(make({0, 0, 1, 5, 1, 1}), Fails<ValueError>("runs[0] is [0, 0, 1]"));
  EXPECT_THAT(make({0, 2, 0, 5, 1, 1}), Fails<ValueError>("runs[0] is [0, 2, 0]"));
  EXPECT_THAT(make({0, 2, -1, 5, 1, 1}), Fails<ValueError>("runs[0, 2] is -1"));
}

TEST(Pattern, ARowIsCheckedBeforeItIsRead) {
  const Pattern pattern = Pattern::window(9, 2, 0, 3);
  EXPECT_THAT(pattern.row(0, 7), ElementsAre(KeyRun{1, 3, 3}));
  EXPECT_THAT([&] { return pattern.row(0, 9); }, Fails<ValueError>("query 9"));
  EXPECT_THAT([&] { return pattern.row(1, 0); }, Fails<ValueError>("head 1"));
}

}  // namespace
}  // namespace oarlock::test
