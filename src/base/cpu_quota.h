// How many CPUs a Linux control group may keep busy.
#pragma once

#include <optional>
#include <string>

namespace oarlock {

/// The tightest quota, rounded up, on this process's groups and those above them, in either version
/// of the interface. `root` goes in front of every path that is read.
std::optional<int> cpu_quota(const std::string& root);

}  // namespace oarlock
