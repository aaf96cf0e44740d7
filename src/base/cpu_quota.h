// How many CPUs a Linux control group may keep busy.
#pragma once

#include <optional>
#include <string>

namespace oarlock {

/// The tightest quota, rounded up, on `group` (such as "/a/b") and the groups above it, in the
/// hierarchy mounted at `mount`. Reads both versions of the interface.
std::optional<int> cpu_quota(const std::string& mount, std::string group);

}  // namespace oarlock
