// The notation of a definition's sizes and formulas: whole numbers, names, + - * / @, brackets, and
// calls such as sum(N[i]).
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace oarlock {

/// One of a call's inputs, or one tensor of a list.
struct Given {
  int place = -1;
  int item = -1;

  explicit operator bool() const { return place >= 0; }
};

struct Expression {
  enum class Kind { kNumber, kName, kCall, kSign };

  Kind kind = Kind::kNumber;
  /// The name, the function or the sign. A sign has two terms, as -x is read as 0 - x.
  std::string word{};
  std::vector<Expression> terms{};
  /// For a name, its place among those that the definition has.
  int64_t number = 0;
  /// For a number that is an input's size, which one.
  Given owner{};
  int axis = 0;
};

/// Also bounds the depth of the reader's recursion.
inline constexpr size_t kLongestExpression = 200;

std::optional<Expression> parse_expression(std::string_view text);

/// On any kind of number: a call's sizes, a tracer's symbols, or a framework's tensors.
/// `value_of` takes what is not a sign, and `combine` takes a sign and two values.
template <class ValueOf, class Combine>
auto evaluate(const Expression& expression, const ValueOf& value_of, const Combine& combine)
    -> decltype(value_of(expression)) {
  if (expression.kind != Expression::Kind::kSign) return value_of(expression);
  const auto left = evaluate(expression.terms[0], value_of, combine);
  return combine(expression.word[0], left, evaluate(expression.terms[1], value_of, combine));
}

/// Whether it is ASCII letters, digits and underscores, and starts with a letter.
bool is_name(std::string_view text);

/// Whether it is such as "N[i]": a size that differs from one tensor of a list to the next.
inline bool is_own_to_item(std::string_view text) {
  return text.ends_with("[i]") && is_name(text.substr(0, text.size() - 3));
}

}  // namespace oarlock
