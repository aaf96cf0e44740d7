#include "core/weight/modes.h"

#include <algorithm>
#include <cmath>

namespace oarlock {

std::string to_string(Compute compute) {
  return kComputes.spell(compute);
}

int32_t int16_level(int32_t trial_squares) {
  // Either rounding moves a block's norm by at most √256 / 2, and the float products by far
  // under 1.
  constexpr double kRounding = 8;
  constexpr double kRoom = (kInt16BlockNorm - kRounding - 1) * kInt16TrialLevel;
  const double level = kRoom / (std::sqrt(static_cast<double>(trial_squares)) + kRounding);
  return static_cast<int32_t>(std::min<double>(level, largest_value(Compute::kInt16)));
}

}  // namespace oarlock
