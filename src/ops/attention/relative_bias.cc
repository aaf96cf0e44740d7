#include "ops/attention/relative_bias.h"

#include <utility>
#include <vector>

#include "base/message.h"
#include "core/floats.h"
#include "core/layout.h"
#include "core/pattern/row_reader.h"

namespace oarlock::attention {
namespace {

Positions read_positions(const Call& call, const char* name, int64_t first,
                         std::optional<Tensor>& kept) {
  const TensorView* given = call.optional_input(name);
  if (given == nullptr) return {nullptr, static_cast<int32_t>(first)};
  auto* own = kept.emplace(kInt32, given->shape()).data<int32_t>();
  for (int64_t index = 0; index < given->size(); ++index) {
    const int64_t value = index_at(*given, index * given->strides()[0]);
    if (!is_position(value)) {
      fail(call.op.name, name, "[", index, "] is ", value, ", but must be between ",
           -kPositionLimit, " and ", kPositionLimit);
    }
    own[index] = static_cast<int32_t>(value);
  }
  return {own, 0};
}

std::pair<int32_t, int32_t> least_and_most(Positions positions, int64_t count) {
  if (positions.given == nullptr) return {positions[0], positions[static_cast<int32_t>(count - 1)]};
  const auto [least, most] = std::minmax_element(positions.given, positions.given + count);
  return {*least, *most};
}

/// Bounds on a key's index less its query's.
struct Distances {
  void add(int64_t query, int64_t first_key, int64_t last_key) {
    least = std::min(least, first_key - query);
    most = std::max(most, last_key - query);
  }

  int64_t least = kMaxLength;
  int64_t most = -kMaxLength;
};

Distances distances_in(const PatternStorage& pattern) {
  return pattern.plans.find_or_make<Distances>({"distances", {}}, [&] {
    Distances own;
    RowReader reader(pattern);
    for (int64_t row = 0; row < pattern.heads * pattern.queries; ++row) {
      const int64_t query = row % pattern.queries;
      const std::span<const KeyRun> runs = reader.row(row / pattern.queries, query);
      if (!runs.empty()) own.add(query, runs.front().start, runs.back().last());
    }
    return own;
  });
}

Distances distances_in(const Call& call, const KeyLimits& limits) {
  Distances own;
  const int64_t items = limits.ranges_differ_by_item() ? call.size("B") : 1;
  for (int64_t row = 0; row < items * limits.queries; ++row) {
    const int64_t query = row % limits.queries;
    const KeyRange range = limits.key_range(row / limits.queries, query);
    if (!range.is_empty()) own.add(query, range.first, range.end - 1);
  }
  const auto* pattern = call.find<Pattern>("pattern");
  if (pattern == nullptr) return own;
  const Distances other = distances_in(PatternStorage::of(*pattern));
  return {std::max(own.least, other.least), std::min(own.most, other.most)};
}

}  // namespace

RelativeBias::RelativeBias(const Call& call, const KeyLimits& limits)
    : middle(static_cast<int32_t>(call.size("N") / 2)), table_(call.input("relative_bias")) {
  const int64_t query_count = call.size("Lq");
  const int64_t key_count = call.size("Lk");
  queries = read_positions(call, "query_positions", key_count - query_count, query_positions_);
  keys = read_positions(call, "key_positions", 0, key_positions_);
  if (query_count == 0 || key_count == 0) return;
  if (queries.given == nullptr && keys.given == nullptr) {
    const auto [least, most] = distances_in(call, limits);
    if (least > most) return;
    first_entry = entry_for(queries.first, static_cast<int32_t>(least), middle);
    last_entry = entry_for(queries.first, static_cast<int32_t>(most), middle);
    return;
  }
  const auto [least_query, most_query] = least_and_most(queries, query_count);
  const auto [least_key, most_key] = least_and_most(keys, key_count);
  first_entry = entry_for(most_query, least_key, middle);
  last_entry = entry_for(least_query, most_key, middle);
}

double RelativeBias::at(int64_t head, int32_t entry) const {
  const int64_t place = head * table_.strides()[0] + entry * table_.strides()[1];
  return visit_float(table_.dtype(),
                     [&]<class T>(T) { return static_cast<double>(table_.data<T>()[place]); });
}

void RelativeBias::write_gradient(std::span<const double> parts, int64_t lots,
                                  const MutableTensorView& gradient) const {
  const int64_t entries = 2 * int64_t{middle} + 1;
  const int64_t rows = gradient.size() / entries;
  std::vector<double> sums(rows * reach());
  for (int64_t part = 0; part * reach() < std::ssize(parts); ++part) {
    double* own = &sums[part / lots % rows * reach()];
    std::transform(own, own + reach(), &parts[part * reach()], own, std::plus());
  }
  const Dims strides = broadcast_strides(gradient.shape(), gradient.strides(), 2);
  visit_float(gradient.dtype(), [&]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t entry = 0; entry < entries; ++entry) {
        const bool is_reached = first_entry <= entry && entry <= last_entry;
        gradient.data<T>()[row * strides[0] + entry * strides[1]] =
            rounded_to<T>(is_reached ? sums[row * reach() + entry - first_entry] : 0);
      }
    }
  });
}

void check_relative_bias(const Call& call) {
  if (!call.has("relative_bias")) {
    if (!call.has("query_positions") && !call.has("key_positions")) return;
    fail(call.op.name, "relative_bias is missing, but positions are only for it");
  }
  if (const int64_t entries = call.size("N"); entries % 2 == 0) {
    fail(call.op.name, "relative_bias has ", entries,
         " entries, but must have an odd number, with the distance 0 in the middle");
  }
}

}  // namespace oarlock::attention
