#include "base/cpu_quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "oarlock/runtime.h"

namespace oarlock {
namespace {

// No limit is "max" in version 2, which does not parse, and -1 in version 1.
std::optional<int> own_quota(const std::string& mount, const std::string& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(mount + group + "/cpu.max") >> quota >> period)) {
    std::ifstream(mount + "/cpu" + group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(mount + "/cpu" + group + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<double>(std::ceil(quota / period), kMaxThreads));
}

}  // namespace

std::optional<int> cpu_quota(const std::string& mount, std::string group) {
  std::optional<int> tightest;
  while (true) {
    const std::optional<int> quota = own_quota(mount, group);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return tightest;
    group.resize(slash);
  }
}

}  // namespace oarlock
