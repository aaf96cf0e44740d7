#include "backends/cpu/attention/plan.h"

#include <array>

#include "fixtures.h"

namespace oarlock::test {
namespace {

const cpu::HeadPlan& plan_of(const Pattern& pattern, int lanes = 16, int64_t bundle = 1) {
  return cpu::plan_for(PatternStorage::of(pattern), lanes, bundle)[0];
}

struct Census {
  /// How often each (head, query, key) is planned.
  std::vector<int> visits;
  int64_t on_row_path = 0;
};

Census take_census(const Pattern& pattern, int lanes, int64_t bundle) {
  Census census{std::vector<int>(bundle * pattern.num_queries() * pattern.num_keys())};
  const auto visit = [&](cpu::PlanRow row, KeyRun run) {
    for (int64_t key = run.start; key <= run.last(); key += run.step) {
      ++census.visits.at((row.head * pattern.num_queries() + row.query) * pattern.num_keys() + key);
    }
    return run.count;
  };
  for (const cpu::Group& group : plan_of(pattern, lanes, bundle).groups) {
    for (const cpu::Band& band : group.bands) {
      for (const cpu::Span& span : group.spans_of(band)) {
        for (int row = 0; row < band.rows; ++row) {
          if ((span.rows >> row & 1) != 0) visit(group.rows[band.first_row + row], span.keys);
        }
      }
    }
    cpu::RowEnds next;
    for (int row = 0; row < group.size(); ++row) {
      for (; next.scattered < group.ends[row].scattered; ++next.scattered) {
        census.on_row_path += visit(group.rows[row], {group.scattered[next.scattered], 1, 1});
      }
      for (; next.runs < group.ends[row].runs; ++next.runs) {
        census.on_row_path += visit(group.rows[row], group.runs[next.runs]);
      }
    }
  }
  return census;
}

TEST(Plan, HasEachPairOnce) {
  const std::array tokens{0, 1, 70};
  for (const Pattern& pattern :
       {Pattern::causal({50, 130}),
        Pattern::window(150, 20, 5, 3) | Pattern::global_tokens(150, tokens),
        Pattern::window(150, 9) | Pattern::window(150, 99, 0, 7), random_pattern({90, 300}, 15),
        random_pattern({90, 300}, 60), Pattern::window({3, 400}, 400, 0, 2),
        Pattern::neighborhood({{19, 5}, {21, 7}}),
        Pattern::neighborhood({{5, 3}, {9, 3, 2}, {11, 3, 3}})}) {
    for (const int lanes : {2, 4, 8, 16}) {
      for (const int64_t bundle : {1, 3}) {
        const std::vector<bool> mask = to_vector<bool>(pattern.to_mask());
        std::vector<int> expected;
        for (int64_t head = 0; head < bundle; ++head) {
          expected.insert(expected.end(), mask.begin(), mask.end());
        }
        EXPECT_TRUE(take_census(pattern, lanes, bundle).visits == expected)
            << to_string(pattern) << lanes;
      }
    }
  }
}

TEST(Plan, SharedKeysTakePanelsAndScatteredOnesRows) {
  EXPECT_EQ(take_census(Pattern::window(512, 64), 16, 1).on_row_path, 0);
  EXPECT_EQ(take_census(Pattern::window(512, 32, 0, 4), 16, 1).on_row_path, 0);
  EXPECT_EQ(take_census(Pattern::causal({1, 500}), 16, 8).on_row_path, 0);
  // Fewer are quicker as siblings.
  EXPECT_EQ(take_census(Pattern::causal({1, 500}), 16, 4).on_row_path, 4 * 500);
  EXPECT_EQ(take_census(Pattern::causal({1, 500}), 16, 1).on_row_path, 500);
  const Pattern scattered = random_pattern({256, 512}, 1);
  EXPECT_EQ(take_census(scattered, 16, 1).on_row_path, scattered.nnz());
}

TEST(Plan, FindsAGridInAPatternThatDoesNotNameIt) {
  const auto disc = [](int64_t i, int64_t j) {
    const int64_t down = i / 64 - j / 64;
    const int64_t across = i % 64 - j % 64;
    return down * down + across * across <= 20;
  };
  const std::array first{0};
  const Pattern image = Pattern::neighborhood({{48, 7}, {64, 7}});
  for (const Pattern& pattern :
       {Pattern::from_mask(image.to_mask()), image | Pattern::global_tokens(3072, first),
        Pattern::from_rule(disc, 3072), Pattern::neighborhood({{48, 7, 2}, {64, 7, 2}}),
        Pattern::neighborhood({{8, 5}, {16, 5}, {24, 5}})}) {
    // In plain order, a panel's keys would take at least 0.7 for each pair.
    EXPECT_LT(plan_of(pattern).work, pattern.nnz() * 62 / 100) << to_string(pattern);
  }
}

TEST(Plan, RulesTakeMemoryLinearInTheLength) {
  constexpr int64_t kLength = 30'000;
  const std::array lengths{10'000, 20'000};
  for (const Pattern& pattern : {Pattern::causal(kLength), Pattern::window(kLength, 4000, 0, 3),
                                 Pattern::documents(lengths)}) {
    size_t entries = 0;
    for (const cpu::Group& group : plan_of(pattern).groups) {
      entries += group.spans.size() + group.runs.size() + group.scattered.size();
    }
    EXPECT_LE(entries, 3 * kLength) << to_string(pattern);
  }
}

TEST(Plan, ALongRowIsCutIntoEvenPieces) {
  const std::array first{0, 1};
  const Extent shape(1, 1'000'000);
  const Pattern pattern = Pattern::window(shape, 99'999) | Pattern::global_tokens(shape, first);
  const cpu::HeadPlan& plan = plan_of(pattern);
  ASSERT_GE(plan.pieces.size(), 32);
  for (const cpu::Piece& piece : plan.pieces) {
    EXPECT_LE(clip(pattern.row(0, 0).back(), piece.keys.first, piece.keys.end).count, 100'000 / 32);
  }
}

TEST(Plan, IsMadeOnceForAllCopiesOfAPattern) {
  const Pattern pattern = Pattern::causal(100);
  EXPECT_EQ(&plan_of(pattern), &plan_of(Pattern(pattern)));
  EXPECT_NE(&plan_of(pattern, 8), &plan_of(pattern, 16));
}

}  // namespace
}  // namespace oarlock::test
