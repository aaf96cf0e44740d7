// Enumerations that users spell by name.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "base/message.h"

namespace oarlock {

/// `names` is in the order of the enumeration.
template <class Enum, size_t kCount>
struct Choices {
  const char* argument;
  std::array<const char*, kCount> names;

  /// A number that was cast to Enum comes out as that number, which parse() refuses.
  [[nodiscard]] std::string spell(Enum value) const {
    const auto place = static_cast<size_t>(value);
    return place < kCount ? std::string(names[place]) : concat(static_cast<int>(value));
  }

  [[nodiscard]] Enum parse(std::string_view who, std::string_view name) const {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
    fail(who, argument, " is '", name, "', but must be one of ", join(names, ", "));
  }
};

}  // namespace oarlock
