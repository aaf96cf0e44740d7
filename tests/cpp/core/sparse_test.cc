#include "fixtures.h"

namespace oarlock::test {
namespace {

using ::testing::ElementsAre;

TEST(Sparse, EveryStorageConvertsToEveryOther) {
  const std::vector<int32_t> offsets{0, 2, 2, 3};
  const std::vector<int64_t> indices{1, 1, 0};
  const std::vector<int16_t> values{5, 6, 7};
  const Csc by_columns(offsets, indices, values, {2, 3});
  const std::vector<AnyArray> all{by_columns, Csr(by_columns), RowSparse(by_columns),
                                  by_columns.to_dense()};
  for (const AnyArray& array : all) {
    EXPECT_THAT(to_vector<int16_t>(Csr(array).to_dense()), ElementsAre(0, 0, 7, 11, 0, 0));
    EXPECT_THAT(to_vector<int16_t>(RowSparse(array).to_dense()), ElementsAre(0, 0, 7, 11, 0, 0));
  }
}

TEST(Sparse, CoordinatesComeInAnyOrder) {
  const std::vector<int32_t> rows{1, 0, 1};
  const std::vector<uint8_t> columns{1, 0, 1};
  const std::vector<float> values{1, 2, 4};
  EXPECT_THAT(to_vector<float>(Csr::from_coordinates(rows, columns, values, {2, 2}).to_dense()),
              ElementsAre(2, 0, 0, 5));
  const auto too_narrow = [&] { return Csr::from_coordinates(rows, columns, values, {2, 1}); };
  EXPECT_THAT(too_narrow, Fails<ValueError>("columns[0] is 1, but the array has 1 columns"));
}

TEST(Sparse, IndicesAreCheckedWhenMadeAndWhenUsed) {
  const std::vector<int32_t> offsets{0, 1};
  std::vector<int32_t> columns{1};
  const std::vector<float> values{1};
  const auto make = [&] { return Csr(offsets, columns, values, {1, 2}); };
  const Csr array = make();
  columns[0] = 2;
  EXPECT_THAT(make, Fails<ValueError>("Csr: columns[0] is 2"));
  EXPECT_THAT([&] { return array.to_dense(); }, Fails<ValueError>("columns[0] is 2"));
  EXPECT_THAT([&] { return multiply(2, array); }, Fails<ValueError>("b's columns[0] is 2"));
}

}  // namespace
}  // namespace oarlock::test
