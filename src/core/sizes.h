// A size that is an expression: whole numbers, names, + - * /, brackets, sum(name) and len(name).
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace oarlock {

/// The number that a name stands for. It comes with its function, as in "sum(N[i])".
using SizeLookup = std::function<int64_t(std::string_view name)>;

/// Division rounds down. Throws, in the name of `who`, if `text` is no expression or overflows.
int64_t evaluate_size(std::string_view who, std::string_view text, const SizeLookup& lookup);

/// Calls `visit` with each name in it, and throws if `text` is no expression.
void visit_size_names(std::string_view who, std::string_view text,
                      const std::function<void(std::string_view)>& visit);

/// Whether it is ASCII letters, digits and underscores, and starts with a letter.
bool is_name(std::string_view text);

/// Whether it is such as "N[i]": a size that differs from one tensor of a list to the next.
inline bool is_own_to_item(std::string_view text) {
  return text.ends_with("[i]") && is_name(text.substr(0, text.size() - 3));
}

}  // namespace oarlock
