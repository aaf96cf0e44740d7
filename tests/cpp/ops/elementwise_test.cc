#include <cmath>
#include <complex>
#include <limits>
#include <map>

#include "fixtures.h"

namespace oarlock::test {
namespace {

class Elementwise : public OnEachBackend {
 protected:
  [[nodiscard]] AnyArray run(const char* name, const AnyArray& a, const AnyArray& b,
                             const std::vector<AnyArray>& out = {}) const {
    return backend_.evaluate(name, {{a, b}, {}}, out)[0];
  }
};
INSTANTIATE_TEST_SUITE_P(, Elementwise, ::testing::ValuesIn(OnEachBackend::names("add")),
                         OnEachBackend::name_of);

using Entries = std::map<std::pair<int64_t, int64_t>, int32_t>;

Entries random_entries(const Dims& shape, int count, unsigned seed) {
  std::minstd_rand engine(seed);
  const int64_t choices = std::min<int64_t>(shape[1], int64_t{2} * count / shape[0] + 2);
  Entries entries;
  for (int entry = 0; entry < count; ++entry) {
    const auto row = static_cast<int64_t>(engine()) % shape[0];
    const auto choice = static_cast<int64_t>(engine()) % choices;
    entries[{row, shape[1] - 1 - choice * (shape[1] / choices)}] = entry;
  }
  return entries;
}

Csr csr_of(const Entries& entries, const Dims& shape) {
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;
  std::vector<int32_t> values;
  for (const auto& [cell, value] : entries) {
    rows.push_back(cell.first);
    columns.push_back(cell.second);
    values.push_back(value);
  }
  return Csr::from_coordinates(rows, columns, values, shape);
}

std::string bits_of_parts(const AnyArray& array) {
  return bits_of({*array.offsets().owner(), *array.indices().owner(), *array.values().owner()});
}

// Each array is an allocation of its own, so that a sanitizer sees any read past its end.
TEST_P(Elementwise, MergesAgreeWithAMapOnSeveralThreads) {
  if (GetParam() == "reference") GTEST_SKIP() << "the reference writes out every cell";
  const Threads threads(3);
  for (const Dims& shape :
       {Dims{2, 20'000}, Dims{30'000, 70'000'000}, Dims{90, int64_t{1} << 40}}) {
    const int count = shape[0] == 2 ? 25'000 : 3000;
    const Entries first = random_entries(shape, count, 1);
    const Entries second = random_entries(shape, count, 2);
    Entries either = first;
    Entries both;
    for (const auto& [cell, value] : second) {
      if (first.contains(cell)) both[cell] = first.at(cell) * value;
      either[cell] -= value;
    }
    const Csr a = csr_of(first, shape);
    const Csr b = csr_of(second, shape);
    const AnyArray difference = run("subtract", a, b);
    EXPECT_TRUE(bits_of_parts(difference) == bits_of_parts(csr_of(either, shape)));
    EXPECT_TRUE(bits_of_parts(run("multiply", a, b)) == bits_of_parts(csr_of(both, shape)));

    for (const auto& [cell, value] : second) {
      either[cell] += value;
    }
    EXPECT_TRUE(bits_of_parts(run("add", difference, b, {difference})) ==
                bits_of_parts(csr_of(either, shape)));
  }
}

TEST_P(Elementwise, AbsentEntriesStayAbsentAgainstNanAndZero) {
  const std::vector<float> stored{0, 0, 6};
  const std::vector<float> others{std::numeric_limits<float>::quiet_NaN(), 0, 3};
  const AnyArray quotient = run("divide", Csr(AnyArray(stored)), others);
  EXPECT_THAT(to_vector<float>(quotient.to_dense()), ::testing::ElementsAre(0, 0, 2));
}

TEST_P(Elementwise, ComplexQuotientsDoNotOverflowEarly) {
  const std::vector<std::complex<float>> huge{{3e37F, 4e37F}};
  const std::complex<float> one = *run("divide", huge, huge).values().data<std::complex<float>>();
  EXPECT_LT(std::abs(one - 1.0F), 1e-6);
}

TEST_P(Elementwise, IntegersWrap) {
  const std::vector<int32_t> largest{std::numeric_limits<int32_t>::max()};
  EXPECT_EQ(*run("add", largest, 1).values().data<int32_t>(), std::numeric_limits<int32_t>::min());
}

TEST_P(Elementwise, AnOutputOfAnotherPatternIsLeftAsItWas) {
  const std::vector<float> first{1, 0, 2};
  const std::vector<float> second{0, 3, 4};
  const Csr a{AnyArray(first)};
  const Csr b{AnyArray(second)};
  for (const char* name : {"add", "multiply"}) {
    EXPECT_THAT([&] { return run(name, a, b, {a}); }, Fails<ValueError>("the result's pattern"));
  }
  EXPECT_EQ(to_vector<float>(a.to_dense()), first);
}

TEST(ElementwiseContract, GivesTheResultsTypeWithoutReadingValues) {
  int handle = 0;
  const Device gpu{Device::Kind::kCuda};
  const TensorView indices(&handle, 0, gpu, kInt32, {3}, {1});
  const AnyArray counts(Storage::kCsr, indices, indices, indices, {2, 9});
  const Arguments arguments{{counts, 0.5}, {}};
  const TensorType type = infer_outputs(registry().find("multiply"), arguments).at(0);
  EXPECT_TRUE(type.dtype == kFloat64 && type.storage == Storage::kCsr);
  EXPECT_EQ(type.shape, counts.shape());
  EXPECT_THAT([&] { return multiply(counts, 2); }, Fails<DeviceError>("on cuda:0"));
}

}  // namespace
}  // namespace oarlock::test
