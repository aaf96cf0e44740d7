#include "base/cpu_quota.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>

namespace oarlock {
namespace {

class CpuQuota : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << '\n';
  }

  void join_version_two(const std::string& group) const {
    write("/proc/self/cgroup", "0::" + group);
    write("/proc/self/mountinfo", "30 23 0:26 / /groups rw shared:4 - cgroup2 cgroup2 rw");
  }

  /// Mounts the group `top` at /groups/`controllers`.
  void join_version_one(const std::string& controllers, const std::string& group,
                        const std::string& top) const {
    write("/proc/self/cgroup", "5:cpuset:/other\n4:" + controllers + ":" + group + "\n0::/");
    write("/proc/self/mountinfo",
          "31 25 0:27 / /groups/cpuset rw - cgroup cgroup rw,cpuset\n32 25 0:28 " + top +
              " /groups/" + controllers + " rw master:9 - cgroup cgroup rw," + controllers);
  }

  void limit(const std::string& folder, const std::string& quota) const {
    write(folder + "/cpu.cfs_quota_us", quota);
    write(folder + "/cpu.cfs_period_us", "100000");
  }

  const std::string root_ =
      ::testing::TempDir() + "oarlock-" + std::to_string(std::random_device()());
};

TEST_F(CpuQuota, RoundsUp) {
  join_version_two("/");
  write("/groups/cpu.max", "150000 100000");
  EXPECT_EQ(cpu_quota(root_), 2);
}

TEST_F(CpuQuota, TakesTheTightestAncestor) {
  join_version_two("/a/b/c");
  write("/groups/a/cpu.max", "300000 100000");
  write("/groups/a/b/cpu.max", "max 100000");
  write("/groups/a/b/c/cpu.max", "800000 100000");
  EXPECT_EQ(cpu_quota(root_), 3);
}

TEST_F(CpuQuota, ReadsVersionOneHoweverTheControllersAreListed) {
  for (const std::string controllers : {"cpu", "cpu,cpuacct", "cpuacct,cpu", "cpuset,cpu,blkio"}) {
    join_version_one(controllers, "/job", "/");
    limit("/groups/" + controllers + "/job", "400000");
    limit("/groups/cpuset/other", "100000");
    EXPECT_EQ(cpu_quota(root_), 4) << controllers;
  }
}

TEST_F(CpuQuota, FindsAGroupWithinAContainersMount) {
  join_version_one("cpu", "/docker/abc/job", "/docker/abc");
  limit("/groups/cpu", "400000");
  EXPECT_EQ(cpu_quota(root_), 4);
  limit("/groups/cpu/job", "200000");
  EXPECT_EQ(cpu_quota(root_), 2);
}

TEST_F(CpuQuota, NoLimitGivesNothing) {
  EXPECT_EQ(cpu_quota(root_), std::nullopt);
  join_version_one("cpu", "/", "/");
  limit("/groups/cpu", "-1");
  EXPECT_EQ(cpu_quota(root_), std::nullopt);
}

}  // namespace
}  // namespace oarlock
