// Building the text of an error.
#pragma once

#include <array>
#include <cstdio>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>

#include "oarlock/error.h"

namespace oarlock {

/// Joins strings, numbers and anything else that has a to_string. Inlining it would only bloat
/// the callers.
template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_convertible_v<Part, std::string_view>) {
      text += part;
    } else if constexpr (std::is_floating_point_v<Part>) {
      std::array<char, 32> digits{};
      std::snprintf(digits.data(), digits.size(), "%.15g", part);
      text += digits.data();
    } else {
      using std::to_string;
      text += to_string(part);
    }
  };
  (append(parts), ...);
  return text;
}

/// Joins what `describe` says of each item.
template <class Items, class Describe>
std::string join(const Items& items, std::string_view separator, Describe describe) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += concat(before, describe(item));
    before = separator;
  }
  return text;
}

template <class Items>
std::string join(const Items& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return item; });
}

/// Such as "a, b or c".
template <class Items>
std::string one_of(const Items& items) {
  std::string text = join(items, ", ");
  const size_t last = text.rfind(", ");
  return last == std::string::npos ? text : text.replace(last, 1, " or");
}

/// Throws "who: parts".
template <class Kind = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view who, const Parts&... parts) {
  throw Kind(concat(who, ": ", parts...));
}

/// Runs `work`, and names `who` in an allocation that fails somewhere below it.
template <class Work>
auto allocating_for(std::string_view who, Work work) {
  try {
    return work();
  } catch (const MemoryError& error) {
    fail<MemoryError>(who, error.what());
  } catch (const std::bad_alloc&) {
    fail<MemoryError>(who, "out of memory");
  }
}

}  // namespace oarlock
