// Which entry of a relative bias a pair gets, for every back end.
#pragma once

#include <cstdint>

#include "ops/attention/any_device.h"

namespace oarlock::attention {

/// A position is smaller than this either way, so that the difference of two fits in 32 bits.
inline constexpr int64_t kPositionLimit = int64_t{1} << 30;

OARLOCK_ON_ANY_DEVICE bool is_position(int64_t value) {
  return -kPositionLimit < value && value < kPositionLimit;
}

/// The queries' or the keys'.
struct Positions {
  OARLOCK_ON_ANY_DEVICE int32_t operator[](int32_t index) const {
    return given != nullptr ? given[index] : first + index;
  }

  const int32_t* given = nullptr;
  /// If none are given, they count from this.
  int32_t first = 0;
};

/// Of a table of 2 * middle + 1.
OARLOCK_ON_ANY_DEVICE int32_t entry_for(int32_t query_position, int32_t key_position,
                                        int32_t middle) {
  const int32_t distance = key_position - query_position;
  return middle + (distance < -middle ? -middle : distance > middle ? middle : distance);
}

}  // namespace oarlock::attention
