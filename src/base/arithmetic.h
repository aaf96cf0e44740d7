// Rounding integer division, for values that are not negative.
#pragma once

#include <type_traits>

namespace oarlock {

template <class Integer>
constexpr Integer ceil_div(Integer value, std::type_identity_t<Integer> divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace oarlock
