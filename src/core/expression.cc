#include "core/expression.h"

#include <algorithm>
#include <charconv>

namespace oarlock {
namespace {

bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool is_in_name(char c) {
  return is_letter(c) || c == '_' || (c >= '0' && c <= '9');
}

class ExpressionReader {
 public:
  explicit ExpressionReader(std::string_view text) : rest_(text) {}

  std::optional<Expression> read() {
    Expression whole = sum();
    if (is_malformed_ || !rest_.empty()) return std::nullopt;
    return whole;
  }

 private:
  using enum Expression::Kind;

  Expression sum() { return chain("+-", &ExpressionReader::product); }
  Expression product() { return chain("*/@", &ExpressionReader::single); }

  Expression chain(std::string_view signs, Expression (ExpressionReader::*term)()) {
    Expression left = (this->*term)();
    while (const char sign = take(signs)) {
      left = {kSign, {sign}, {left, (this->*term)()}};
    }
    return left;
  }

  Expression single() {
    if (take("-") != 0) return {kSign, "-", {Expression(), single()}};
    if (take("(") != 0) return closed(sum());
    const auto length = std::find_if_not(rest_.begin(), rest_.end(), is_in_name) - rest_.begin();
    const size_t suffix = rest_.substr(length).starts_with("[i]") ? 3 : 0;
    Expression own{kName, std::string(rest_.substr(0, length + suffix))};
    rest_.remove_prefix(own.word.size());
    if (!is_name(own.word) && !is_own_to_item(own.word)) return number(own.word);
    if (take("(") == 0) return own;
    own.kind = kCall;
    do {
      own.terms.push_back(sum());
    } while (take(",") != 0);
    return closed(own);
  }

  Expression number(std::string_view word) {
    Expression own;
    const auto [stop, error] = std::from_chars(word.data(), word.data() + word.size(), own.number);
    is_malformed_ |= error != std::errc() || stop != word.data() + word.size();
    return own;
  }

  Expression closed(Expression inner) {
    is_malformed_ |= take(")") == 0;
    return inner;
  }

  /// The next character if it is one of these, or else 0.
  char take(std::string_view characters) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (rest_.find_first_of(characters) != 0) return 0;
    const char taken = rest_[0];
    rest_.remove_prefix(1);
    return taken;
  }

  std::string_view rest_;
  bool is_malformed_ = false;
};

}  // namespace

std::optional<Expression> parse_expression(std::string_view text) {
  return text.size() > kLongestExpression ? std::nullopt : ExpressionReader(text).read();
}

bool is_name(std::string_view text) {
  return !text.empty() && is_letter(text[0]) && std::all_of(text.begin(), text.end(), is_in_name);
}

}  // namespace oarlock
