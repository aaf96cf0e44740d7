#include "base/cpu_quota.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>

namespace oarlock {
namespace {

class CpuQuota : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(mount_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(mount_ + path).parent_path());
    std::ofstream(mount_ + path) << text << '\n';
  }

  const std::string mount_ =
      ::testing::TempDir() + "oarlock-" + std::to_string(std::random_device()());
};

TEST_F(CpuQuota, RoundsUp) {
  write("/cpu.max", "150000 100000");
  EXPECT_EQ(cpu_quota(mount_, "/"), 2);
}

TEST_F(CpuQuota, TakesTheTightestAncestor) {
  write("/a/cpu.max", "300000 100000");
  write("/a/b/cpu.max", "max 100000");
  write("/a/b/c/cpu.max", "800000 100000");
  EXPECT_EQ(cpu_quota(mount_, "/a/b/c"), 3);
}

TEST_F(CpuQuota, ReadsVersionOneAtAContainersRoot) {
  write("/cpu/cpu.cfs_quota_us", "400000");
  write("/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(mount_, "/docker/abc"), 4);
}

TEST_F(CpuQuota, NoLimitGivesNothing) {
  write("/cpu/cpu.cfs_quota_us", "-1");
  write("/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(mount_, "/"), std::nullopt);
}

}  // namespace
}  // namespace oarlock
