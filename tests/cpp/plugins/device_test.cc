#include <array>
#include <thread>

#include "fixtures.h"

namespace oarlock::test {
namespace {

class ToyDevice : public ::testing::Test {
 protected:
  static std::vector<int64_t> fetch(const TensorView& tensor) {
    return to_vector<int64_t>(to_device(tensor, {}));
  }

  [[nodiscard]] Tensor add_stream(const TensorView& x) const {
    return ops_.call("add_stream", {{x}, {}})[0];
  }

  const Registry& ops_ = load_library(TOY_DEVICE_LIBRARY);
  const Device toy_ = find_device("toy");
  const std::vector<int64_t> numbers_{1, 2, 3, 4};
  const Tensor x_ = to_device(TensorView(numbers_, {2, 2}), toy_);
  const TensorView transposed_ = x_.with_layout({2, 2}, {1, 2});
};

TEST_F(ToyDevice, CopiesKeepValuesWhateverTheStridesAndDevices) {
  EXPECT_EQ(to_string(x_.device()), "toy:0");
  EXPECT_EQ(fetch(x_), numbers_);
  const Tensor second = to_device(transposed_, find_device("toy:1"));
  EXPECT_THAT(fetch(second), ::testing::ElementsAre(1, 3, 2, 4));
  EXPECT_THAT(fetch(add_stream(second)), ::testing::ElementsAre(12, 14, 13, 15));
  EXPECT_TRUE(fetch(Tensor(kInt64, {0, 3}, toy_)).empty());
}

TEST_F(ToyDevice, GivenOutputsMayHaveAnyStridesButMayNotBeInputs) {
  const Tensor y(kInt64, {2, 2}, toy_);
  ops_.call("add_stream", {{x_}, {}}, std::array{y.with_layout({2, 2}, {1, 2})});
  EXPECT_THAT(fetch(y), ::testing::ElementsAre(11, 13, 12, 14));
  EXPECT_THAT(
      [&] {
        ops_.call("add_stream", {{transposed_}, {}}, std::array<MutableTensorView, 1>{x_});
      },
      Fails<ValueError>("y shares memory with x"));
}

TEST_F(ToyDevice, AStreamIsSetForOneThreadAndDevice) {
  int64_t stream = -1;
  set_stream(toy_, &stream);
  EXPECT_EQ(fetch(add_stream(x_))[0], 0);
  EXPECT_NE(current_stream(find_device("toy:1")), &stream);
  std::thread([&] { EXPECT_EQ(fetch(add_stream(x_))[0], 11); }).join();
  EXPECT_THAT([&] { synchronize(toy_); }, Fails<DeviceError>("toy: the stream has failed"));
  set_stream(toy_, nullptr);
  EXPECT_EQ(fetch(add_stream(x_))[0], 11);
}

TEST_F(ToyDevice, IsCurrentInAKernelAndItsTasksAndOnlyThere) {
  const auto current = [&](int64_t count) {
    return ops_.call("current", {{Tensor(kInt64, {count}, find_device("toy:1"))}, {}})[0];
  };
  EXPECT_THAT(fetch(current(100'000)), ::testing::Each(1));
  EXPECT_THAT([&] { return current(1); }, Fails<ValueError>("there are no tasks"));
  EXPECT_EQ(fetch(ops_.call("current_outside", {})[0])[0], 0);
}

TEST_F(ToyDevice, NamesWhatIsMissing) {
  for (const char* name : {"npu", "toy:", "toy:x", "toy:0:0"}) {
    EXPECT_THAT([&] { return find_device(name); }, Fails<DeviceError>("only cpu, toy"));
  }
  EXPECT_THAT([] { return find_device("toy:2"); }, Fails<DeviceError>("as this machine has 2"));
  EXPECT_THAT([&] { return Tensor(kFloat32, {1 << 23}, toy_); },
              Fails<MemoryError>("cannot allocate 33554432 bytes on toy:0: a toy has 16 MiB"));
  EXPECT_THAT(
      [&] { return inverse_ex(x_); },
      Fails<DeviceError>("a is on toy:0, which lacks this operator for float64; it runs on cpu"));
  EXPECT_THAT([&] { return add_stream(numbers_); }, Fails<DeviceError>("it runs on toy"));
}

TEST_F(ToyDevice, ItsKernelsAreHeldToTheReference) {
  const std::vector<CheckResult> results = check_backends(registry().only("toy").backends(), 1);
  ASSERT_EQ(results.size(), 2);
  EXPECT_THAT(results[0].failure, ::testing::HasSubstr("but should be"));
  EXPECT_EQ(results[1].op + results[1].failure, "inverse_backward");
  EXPECT_GT(results[1].cases, 100);
}

}  // namespace
}  // namespace oarlock::test
