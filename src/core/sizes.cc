#include "core/sizes.h"

#include <algorithm>
#include <charconv>

#include "base/message.h"

namespace oarlock {
namespace {

// Also bounds the depth of the reader's recursion.
constexpr size_t kLongestExpression = 200;

bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool is_in_name(char c) {
  return is_letter(c) || c == '_' || (c >= '0' && c <= '9');
}

class SizeReader {
 public:
  SizeReader(std::string_view who, std::string_view text, const SizeLookup& lookup)
      : who_(who), text_(text), rest_(text), lookup_(lookup) {}

  int64_t read() {
    if (text_.size() > kLongestExpression) refuse();
    const int64_t value = terms();
    if (!rest_.empty()) refuse();
    return value;
  }

  /// Whether it overflowed, or divided by what is not positive.
  [[nodiscard]] bool broke_down() const { return broke_down_; }

 private:
  int64_t terms() {
    int64_t value = factors();
    while (true) {
      if (take("+")) {
        broke_down_ |= __builtin_add_overflow(value, factors(), &value);
      } else if (take("-")) {
        broke_down_ |= __builtin_sub_overflow(value, factors(), &value);
      } else {
        return value;
      }
    }
  }

  int64_t factors() {
    int64_t value = single();
    while (true) {
      if (take("*")) {
        broke_down_ |= __builtin_mul_overflow(value, single(), &value);
      } else if (take("/")) {
        const int64_t divisor = single();
        broke_down_ |= divisor <= 0;
        if (divisor > 0) value = value / divisor - (value % divisor < 0 ? 1 : 0);
      } else {
        return value;
      }
    }
  }

  int64_t single() {
    if (take("(")) {
      const int64_t value = terms();
      if (!take(")")) refuse();
      return value;
    }
    const char* start = rest_.data();
    const bool is_call = take("sum(") || take("len(");
    const auto length = std::find_if_not(rest_.begin(), rest_.end(), is_in_name) - rest_.begin();
    const std::string_view word = rest_.substr(0, length);
    rest_.remove_prefix(length);
    if (is_call) {
      take("[i]");
      if (!take(")")) refuse();
      return lookup_(std::string_view(start, rest_.data() - start));
    }
    if (is_name(word)) return lookup_(word);
    int64_t number = 0;
    const auto [stop, error] = std::from_chars(word.data(), word.data() + length, number);
    if (error != std::errc() || stop != rest_.data()) refuse();
    return number;
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  [[noreturn]] void refuse() const {
    fail(who_, "the size '", text_, "' must be '?', or up to ", kLongestExpression,
         " characters of names, whole numbers, + - * /, brackets, sum(N[i]) and len(list)");
  }

  std::string_view who_;
  std::string_view text_;
  std::string_view rest_;
  const SizeLookup& lookup_;
  bool broke_down_ = false;
};

}  // namespace

int64_t evaluate_size(std::string_view who, std::string_view text, const SizeLookup& lookup) {
  SizeReader reader(who, text, lookup);
  const int64_t size = reader.read();
  if (size >= 0 && !reader.broke_down()) return size;
  std::string given;
  visit_size_names(
      who, text, [&](std::string_view name) { given += concat(", ", name, " is ", lookup(name)); });
  fail(who, "the size ", text,
       reader.broke_down() ? " overflows, or has a divisor below 1"
                           : concat(" is ", size, ", but must not be negative"),
       given.empty() ? "" : concat(" (", given.substr(2), ")"));
}

void visit_size_names(std::string_view who, std::string_view text,
                      const std::function<void(std::string_view)>& visit) {
  const SizeLookup lookup = [&](std::string_view name) {
    visit(name);
    return 1;
  };
  SizeReader(who, text, lookup).read();
}

bool is_name(std::string_view text) {
  return !text.empty() && is_letter(text[0]) && std::all_of(text.begin(), text.end(), is_in_name);
}

}  // namespace oarlock
