#include <array>
#include <type_traits>

#include "fixtures.h"

namespace oarlock::test {
namespace {

static_assert(std::is_convertible_v<Tensor, TensorView>);
static_assert(!std::is_convertible_v<TensorView, MutableTensorView>);

TEST(TensorView, ReadsAContainerInPlace) {
  const std::vector<double> values(6);
  const TensorView view(values, {2, 3});
  EXPECT_EQ(view.data<double>(), values.data());
  EXPECT_EQ(view.dtype(), kFloat64);
  EXPECT_EQ(view.strides(), (Dims{3, 1}));
  EXPECT_EQ(TensorView(values).shape(), Dims{6});
}

TEST(TensorView, RefusesAShapeThatDoesNotFit) {
  const std::vector<float> values(6);
  EXPECT_THAT(
      [&] {
        return TensorView(values, {2, 4});
      },
      Fails<ValueError>("has 8 elements, but the data has 6"));
  EXPECT_THAT([&] { return TensorView(values.data(), {-1}); }, Fails<ValueError>("negative"));
  EXPECT_THAT(
      [&] {
        return TensorView(values.data(), {2, 3}, {1});
      },
      Fails<ValueError>("strides [1]"));
  EXPECT_THAT([] { return TensorView(static_cast<float*>(nullptr), {1}); },
              Fails<ValueError>("null"));
}

TEST(TensorView, RefusesToBeReadAsWhatItIsNot) {
  std::array<float, 1> value{};
  EXPECT_THAT([&] { return TensorView(value).data<double>(); },
              Fails<TypeError>("float32 as float64"));
  const TensorView remote(&value, 0, {Device::Kind::kCuda, 1}, kFloat32, {1}, {1});
  EXPECT_THAT([&] { return remote.data<float>(); }, Fails<DeviceError>("cuda:1"));
}

TEST(Tensor, CopiesShareTheirMemory) {
  const Tensor first(kInt32, {2, 2});
  const std::vector<Tensor> copies{first};
  first.values<int32_t>()[3] = 7;
  EXPECT_EQ(copies[0].values<int32_t>()[3], 7);
}

TEST(Tensor, RefusesWhatNoMachineHolds) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_THAT([&] { return Tensor(kFloat32, {kHuge, kHuge}); }, Fails<MemoryError>("2^63"));
  EXPECT_THAT([&] { return Tensor(kFloat32, {kHuge, 1024}); }, Fails<MemoryError>("GiB"));
}

TEST(Dims, HasALimit) {
  const std::vector<int64_t> sizes(kMaxRank + 1, 1);
  EXPECT_THAT([&] { return Dims(sizes); }, Fails<ValueError>("at most 16"));
}

}  // namespace
}  // namespace oarlock::test
