#include "base/memory.h"

#include "fixtures.h"

namespace oarlock::test {
namespace {

TEST(Memory, StartsOnACacheLine) {
  for (const int64_t count : {0, 1, 1000, 5'000'000}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(Buffer<char>(count).data()) % kCacheLineBytes, 0);
  }
}

TEST(Memory, AnImpossibleRequestGivesItsSize) {
  EXPECT_THAT([] { allocate(int64_t{1} << 62, 8); },
              Fails<MemoryError>("36893488147419103232 bytes"));
}

TEST(Memory, AKeptBlockIsHandedOutOnce) {
  constexpr int64_t kBytes = 6 << 20;
  const auto kept = reinterpret_cast<uintptr_t>(Buffer<char>(kBytes).data());
  const Buffer<char> first(kBytes);
  const Buffer<char> second(kBytes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first.data()), kept);
  EXPECT_NE(first.data(), second.data());
}

}  // namespace
}  // namespace oarlock::test
