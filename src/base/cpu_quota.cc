#include "base/cpu_quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <vector>

#include "oarlock/runtime.h"

namespace oarlock {
namespace {

/// Where the group `top` of a hierarchy, with those below it, appears in the file system.
struct GroupMount {
  std::string top;
  std::string folder;
};

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// A line is "id parent device top folder options [tags] - type source controllers".
std::vector<GroupMount> group_mounts(const std::string& root, bool is_version_two) {
  std::vector<GroupMount> mounts;
  std::ifstream table(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    GroupMount mount;
    std::string skipped;
    words >> skipped >> skipped >> skipped >> mount.top >> mount.folder;
    while (words >> skipped && skipped != "-") {
    }
    std::string type;
    std::string controllers;
    words >> type >> skipped >> controllers;
    if (is_version_two ? type == "cgroup2" : type == "cgroup" && lists_cpu(controllers)) {
      mounts.push_back(mount);
    }
  }
  return mounts;
}

// No limit is "max" in version 2, which does not parse, and -1 in version 1.
double own_quota(const std::string& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : INFINITY;
}

double tightest_quota(const std::string& root, const GroupMount& mount, std::string group) {
  if ((group + "/").starts_with(mount.top + "/")) group.erase(0, mount.top.size());
  double tightest = INFINITY;
  const std::string folder = root + mount.folder;
  while (true) {
    tightest = std::min(tightest, own_quota(folder + group));
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return tightest;
    group.resize(slash);
  }
}

}  // namespace

std::optional<int> cpu_quota(const std::string& root) {
  double tightest = INFINITY;
  // A line is "id:controllers:group", and version 2 names no controllers.
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (!controllers.empty() && !lists_cpu(controllers)) continue;
    for (const GroupMount& mount : group_mounts(root, controllers.empty())) {
      tightest = std::min(tightest, tightest_quota(root, mount, group));
    }
  }
  if (std::isinf(tightest)) return std::nullopt;
  return static_cast<int>(std::min<double>(std::ceil(tightest), kMaxThreads));
}

}  // namespace oarlock
