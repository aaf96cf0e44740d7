// Putting a row's keys in order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace oarlock {

/// Keeps its scratch from one row to the next.
class KeySorter {
 public:
  /// Sorts `keys` in place, and returns those that are left once repeats are dropped.
  std::span<int32_t> sort_unique(std::span<int32_t> keys);

 private:
  std::vector<uint64_t> bitmap_;
};

}  // namespace oarlock
