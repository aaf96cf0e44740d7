#include "core/pattern/encoding.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <vector>

#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/rules.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

class FormulaEncoder {
 public:
  /// The number of its record, which is written unless it has been.
  int64_t record(const Formula& formula) {
    if (const auto found = numbers_.find(&formula); found != numbers_.end()) return found->second;
    std::vector<int64_t> operands;
    operands.reserve(formula.operands.size());
    for (const FormulaPtr& operand : formula.operands) {
      operands.push_back(record(*operand));
    }
    words.insert(words.end(), {static_cast<int64_t>(formula.kind), 0});
    const int64_t start = std::ssize(words);
    if (formula.rule != nullptr) formula.rule->encode(words);
    words.insert(words.end(), operands.begin(), operands.end());
    words[start - 1] = std::ssize(words) - start;
    return numbers_.emplace(&formula, std::ssize(numbers_)).first->second;
  }

  std::vector<int64_t> words;

 private:
  std::unordered_map<const Formula*, int64_t> numbers_;
};

/// Null if it is damaged.
FormulaPtr decode_record(Extent shape, int64_t kind, std::span<const int64_t> words,
                         const std::vector<FormulaPtr>& earlier) {
  if (kind == static_cast<int64_t>(Formula::Kind::kRule)) return decode_rule(shape, words);
  if (kind > static_cast<int64_t>(Formula::Kind::kIntersection) || words.empty()) return nullptr;
  std::vector<FormulaPtr> operands;
  int64_t rules = 0;
  for (const int64_t number : words) {
    if (number >= std::ssize(earlier)) return nullptr;
    rules += operands.emplace_back(earlier[number])->rules;
    if (rules > kMostRules || operands.back()->depth >= kMostFormulaDepth) return nullptr;
  }
  return join_formulas(static_cast<Formula::Kind>(kind), operands);
}

}  // namespace

std::optional<Tensor> encode_formulas(const Pattern& pattern) {
  const std::vector<FormulaPtr>& formulas = PatternStorage::of(pattern).formulas;
  if (formulas.empty()) return {};
  FormulaEncoder encoder;
  std::vector<int64_t> heads;
  heads.reserve(formulas.size());
  for (const FormulaPtr& formula : formulas) {
    heads.push_back(encoder.record(*formula));
  }
  Tensor words(kInt64, {std::ssize(encoder.words) + std::ssize(heads)});
  std::ranges::copy(heads, std::ranges::copy(encoder.words, words.data<int64_t>()).out);
  return words;
}

Pattern decode_formulas(const TensorView& words, const Dims& shape) {
  constexpr std::string_view kWho = "Pattern";
  check_pattern_shape(kWho, shape);
  const IndexArgument list(kWho, "formulas", words, 1, 1);
  const Extent extent(shape[shape.size() - 2], shape[shape.size() - 1]);
  const int64_t end = list.length() - element_count(leading_dims(shape, 2));
  if (end < 0) fail(kWho, "the stored data is damaged: formulas is too short for ", shape);
  std::vector<int64_t> all(list.length());
  list.read(0, 0, list.length(), std::numeric_limits<int64_t>::max(), "none may be negative",
            all.data());
  const auto require = [&](bool is_sound, int64_t place) {
    if (is_sound) return;
    fail(kWho, "the stored data is damaged: formulas[", place, "] begins no formula of ", shape);
  };

  std::vector<FormulaPtr> records;
  for (int64_t place = 0; place < end; place += 2 + all[place + 1]) {
    require(place + 2 <= end && all[place + 1] <= end - place - 2, place);
    const auto own = std::span(all).subspan(place + 2, all[place + 1]);
    records.push_back(decode_record(extent, all[place], own, records));
    require(records.back() != nullptr, place);
  }
  return define_pattern(kWho, shape, [&](int64_t head) {
    require(all[end + head] < std::ssize(records), end + head);
    return records[all[end + head]];
  });
}

}  // namespace oarlock
