#include "core/pattern/rules.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "core/pattern/complement.h"
#include "core/pattern/neighborhood.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

/// The key that a query lines up with. It is negative if there are more queries than keys.
int64_t position_of(int64_t query, Extent shape) {
  return query + shape.keys - shape.queries;
}

RowRule::Row one_run(int64_t start, int64_t count, int64_t step, std::vector<KeyRun>& room) {
  if (count <= 0) return {};
  room.resize(1);
  room[0] = {static_cast<int32_t>(start), static_cast<int32_t>(count),
             static_cast<int32_t>(count > 1 ? step : 1)};
  return {room};
}

/// The mean over `rows` of them.
RowLoad load_of_runs(std::span<const KeyRun> runs, int64_t rows, double reach) {
  int64_t spaced = 0;
  for (const KeyRun& run : runs) {
    spaced += run.step > 1 ? run.count : 0;
  }
  const auto count = static_cast<double>(std::max<int64_t>(rows, 1));
  return {static_cast<double>(runs.size()) / count, static_cast<double>(spaced) / count, reach};
}

class WindowRule final : public RowRule {
 public:
  // Nothing lies further than these limits, and so no product can overflow.
  WindowRule(Extent shape, int64_t left, int64_t right, int64_t dilation)
      : shape_(shape),
        left_(std::min(left, kMaxLength)),
        right_(std::min(right, kMaxLength)),
        dilation_(std::min(dilation, kMaxLength + 1)) {}

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    const int64_t position = position_of(query, shape_);
    const int64_t low =
        position < 0 ? steps_in(dilation_ - 1 - position) : -std::min(left_, steps_in(position));
    const int64_t high = std::min(right_, steps_in(shape_.keys - 1 - position));
    return one_run(position + low * dilation_, high - low + 1, dilation_, room);
  }

  [[nodiscard]] RowLoad load() const override {
    const auto count = static_cast<double>(std::min(left_ + right_, steps_in(shape_.keys)) + 1);
    return {1, dilation_ > 1 ? count : 0, count * static_cast<double>(dilation_)};
  }

  void encode(std::vector<int64_t>& words) const override {
    words.insert(words.end(), {kWindowRule, left_, right_, dilation_});
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    return std::min(shape_.queries, shape_.keys) +
           on_diagonals(left_, shape_.keys, shape_.queries) +
           on_diagonals(right_, shape_.queries, shape_.keys);
  }

  [[nodiscard]] std::unique_ptr<RowRule> united(const RowRule& rule) const override {
    const auto* other = dynamic_cast<const WindowRule*>(&rule);
    if (other == nullptr || other->dilation_ != dilation_) return nullptr;
    return std::make_unique<WindowRule>(shape_, std::max(left_, other->left_),
                                        std::max(right_, other->right_), dilation_);
  }

 private:
  [[nodiscard]] int64_t steps_in(int64_t distance) const {
    return dilation_ == 1 ? distance : distance / dilation_;
  }

  /// The pairs on `count` diagonals to one side. Number t has length - t * dilation, up to `most`.
  [[nodiscard]] int64_t on_diagonals(int64_t count, int64_t length, int64_t most) const {
    const int64_t last = std::min(count, steps_in(length));
    const int64_t whole = std::min(last, steps_in(std::max<int64_t>(length - most, 0)));
    const int64_t cut = last - whole;
    return whole * most + cut * (2 * length - (whole + 1 + last) * dilation_) / 2;
  }

  Extent shape_;
  int64_t left_;
  int64_t right_;
  int64_t dilation_;
};

class TopLeftRule final : public RowRule {
 public:
  explicit TopLeftRule(Extent shape) : shape_(shape) {}

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    return one_run(0, std::min(query + 1, shape_.keys), 1, room);
  }

  [[nodiscard]] RowLoad load() const override { return {1, 0, static_cast<double>(side())}; }

  void encode(std::vector<int64_t>& words) const override { words.push_back(kTopLeftRule); }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    return side() * (side() + 1) / 2 + (shape_.queries - side()) * shape_.keys;
  }

 private:
  [[nodiscard]] int64_t side() const { return std::min(shape_.queries, shape_.keys); }

  Extent shape_;
};

class GlobalTokensRule final : public RowRule {
 public:
  GlobalTokensRule(Extent shape, std::vector<int32_t> tokens)
      : shape_(shape), tokens_(std::move(tokens)) {
    RunWriter writer(runs_);
    writer.add_keys(tokens_);
    writer.end_row();
    pairs_before_ = pairs_before(runs_);
  }

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    if (std::binary_search(tokens_.begin(), tokens_.end(), position_of(query, shape_))) {
      return one_run(0, shape_.keys, 1, room);
    }
    return {runs_, pairs_before_.data()};
  }

  [[nodiscard]] RowLoad load() const override {
    return load_of_runs(runs_, 1, tokens_.empty() ? 0 : tokens_.back() - tokens_.front() + 1);
  }

  void encode(std::vector<int64_t>& words) const override {
    words.push_back(kGlobalTokensRule);
    words.insert(words.end(), tokens_.begin(), tokens_.end());
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    const int64_t full_rows =
        tokens_.end() - std::lower_bound(tokens_.begin(), tokens_.end(), position_of(0, shape_));
    return full_rows * shape_.keys + (shape_.queries - full_rows) * std::ssize(tokens_);
  }

  [[nodiscard]] std::unique_ptr<RowRule> united(const RowRule& rule) const override {
    const auto* other = dynamic_cast<const GlobalTokensRule*>(&rule);
    if (other == nullptr) return nullptr;
    std::vector<int32_t> tokens;
    std::ranges::set_union(tokens_, other->tokens_, std::back_inserter(tokens));
    return std::make_unique<GlobalTokensRule>(shape_, std::move(tokens));
  }

 private:
  Extent shape_;
  std::vector<int32_t> tokens_;
  std::vector<KeyRun> runs_;
  std::vector<int64_t> pairs_before_;
};

class DocumentsRule final : public RowRule {
 public:
  explicit DocumentsRule(std::vector<int64_t> ends) : ends_(std::move(ends)) {
    for (int64_t start = 0; const int64_t end : ends_) {
      pairs_ += (end - start) * (end - start);
      start = end;
    }
  }

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    const auto end = std::ranges::upper_bound(ends_, query);
    const int64_t start = end == ends_.begin() ? 0 : end[-1];
    return one_run(start, *end - start, 1, room);
  }

  [[nodiscard]] RowLoad load() const override {
    return {1, 0,
            pairs_ == 0 ? 0 : static_cast<double>(pairs_) / static_cast<double>(ends_.back())};
  }

  void encode(std::vector<int64_t>& words) const override {
    words.push_back(kDocumentsRule);
    words.insert(words.end(), ends_.begin(), ends_.end());
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override { return pairs_; }

 private:
  std::vector<int64_t> ends_;
  int64_t pairs_ = 0;
};

class ListedRule final : public RowRule {
 public:
  ListedRule(RunTable table, int64_t first, int64_t queries, int64_t repeats)
      : table_(std::move(table)),
        first_(first),
        rows_(ceil_div(queries, repeats)),
        queries_(queries),
        repeats_(repeats) {
    if (repeats > 1) pairs_before_ = pairs_before(runs());
  }

  Row row(int64_t query, std::vector<KeyRun>&) const override {
    if (repeats_ == 1) return {table_.row(first_ + query)};
    const std::span<const KeyRun> own = table_.row(first_ + query / repeats_);
    return {own, &pairs_before_[own.data() - runs().data()]};
  }

  [[nodiscard]] RowLoad load() const override {
    double reach = 0;
    for (int64_t index = 0; index < rows_; ++index) {
      const std::span<const KeyRun> own = table_.row(first_ + index);
      if (!own.empty()) reach += own.back().last() - own.front().start + 1;
    }
    return load_of_runs(runs(), rows_, reach / static_cast<double>(std::max<int64_t>(rows_, 1)));
  }

  void encode(std::vector<int64_t>& words) const override {
    words.insert(words.end(), {kListedRule, repeats_});
    for (int64_t index = 0; index <= rows_; ++index) {
      words.push_back(table_.offsets[first_ + index] - table_.offsets[first_]);
    }
    for (const KeyRun& run : runs()) {
      words.insert(words.end(), {run.start, run.count, run.step});
    }
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    int64_t count = 0;
    for (int64_t index = 0; index < rows_; ++index) {
      count +=
          count_keys(table_.row(first_ + index)) * std::min(repeats_, queries_ - index * repeats_);
    }
    return count;
  }

  [[nodiscard]] int64_t held_runs() const override { return std::ssize(runs()); }

 private:
  [[nodiscard]] std::span<const KeyRun> runs() const { return table_.rows(first_, rows_); }

  RunTable table_;
  int64_t first_;
  int64_t rows_;
  int64_t queries_;
  int64_t repeats_;
  std::vector<int64_t> pairs_before_;
};

FormulaPtr decode_listed(Extent shape, std::span<const int64_t> words) {
  if (words.empty() || words[0] < 1 || words[0] > kMaxLength) return nullptr;
  const int64_t rows = ceil_div(shape.queries, words[0]);
  const int64_t left = std::ssize(words) - rows - 2;
  if (left < 0 || left % 3 != 0) return nullptr;
  const int64_t* offsets = words.data() + 1;
  const Pattern listed =
      Pattern::from_runs(TensorView(offsets, {rows + 1}),
                         TensorView(offsets + rows + 1, {left / 3, 3}), {rows, shape.keys});
  return listed_rows(PatternStorage::of(listed).table(), 0, shape.queries, words[0]);
}

}  // namespace

FormulaPtr top_left_rule(Extent shape) {
  return formula_of(std::make_unique<TopLeftRule>(shape));
}

FormulaPtr window_rule(Extent shape, int64_t left, int64_t right, int64_t dilation) {
  return formula_of(std::make_unique<WindowRule>(shape, left, right, dilation));
}

FormulaPtr global_tokens_rule(Extent shape, std::vector<int32_t> tokens) {
  return formula_of(std::make_unique<GlobalTokensRule>(shape, std::move(tokens)));
}

FormulaPtr documents_rule(std::vector<int64_t> ends) {
  return formula_of(std::make_unique<DocumentsRule>(std::move(ends)));
}

FormulaPtr listed_rows(const RunTable& table, int64_t first, int64_t queries, int64_t repeats) {
  return formula_of(std::make_unique<ListedRule>(table, first, queries, repeats));
}

FormulaPtr decode_rule(Extent shape, std::span<const int64_t> words) {
  if (words.empty() || std::ranges::min(words) < 0) return nullptr;
  const std::span<const int64_t> rest = words.subspan(1);
  switch (words[0]) {
    case kWindowRule:
      if (rest.size() != 3 || rest[2] == 0) return nullptr;
      return window_rule(shape, rest[0], rest[1], rest[2]);
    case kGlobalTokensRule:
      if (std::ranges::adjacent_find(rest, std::greater_equal()) != rest.end()) return nullptr;
      if (!rest.empty() && rest.back() >= shape.keys) return nullptr;
      return global_tokens_rule(shape, std::vector<int32_t>(rest.begin(), rest.end()));
    case kDocumentsRule:
      if (rest.empty() || !std::ranges::is_sorted(rest)) return nullptr;
      if (rest.back() != shape.queries || rest.back() != shape.keys) return nullptr;
      return documents_rule({rest.begin(), rest.end()});
    case kListedRule:
      return decode_listed(shape, rest);
    case kTopLeftRule:
      return rest.empty() ? top_left_rule(shape) : nullptr;
    case kNeighborhoodRule:
      return decode_neighborhood(shape, rest);
    case kComplementRule: {
      if (rest.empty() || rest[0] == kComplementRule) return nullptr;
      const FormulaPtr inner = decode_rule(shape, rest);
      return inner != nullptr ? complement_of(shape, inner) : nullptr;
    }
    default:
      return nullptr;
  }
}

}  // namespace oarlock
