// What a pattern says of itself.
#include "oarlock/pattern.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>

#include "base/message.h"
#include "base/parallel.h"
#include "core/pattern/formula.h"
#include "core/pattern/row_reader.h"

namespace oarlock {
namespace {

constexpr int64_t kRowsPerComparison = 256;
constexpr double kCyclesPerComparedRow = 200;

bool have_same_rows(const PatternStorage& a, const PatternStorage& b, int64_t head) {
  std::atomic<bool> differ{false};
  const int threads = threads_for(static_cast<double>(a.queries) * kCyclesPerComparedRow);
  parallel_workers(ceil_div(a.queries, kRowsPerComparison), threads, [&](TaskQueue& queue) {
    RowReader a_rows(a);
    RowReader b_rows(b);
    while (!differ && queue.take()) {
      const int64_t first = queue.task() * kRowsPerComparison;
      for (int64_t query = first; query < std::min(first + kRowsPerComparison, a.queries);
           ++query) {
        if (!std::ranges::equal(a_rows.row(head, query), b_rows.row(head, query))) differ = true;
      }
    }
  });
  return !differ;
}

}  // namespace

const Dims& Pattern::shape() const {
  return storage_->shape;
}

int64_t Pattern::num_queries() const {
  return storage_->queries;
}

int64_t Pattern::num_keys() const {
  return storage_->keys;
}

int64_t Pattern::num_heads() const {
  return storage_->heads;
}

int64_t Pattern::nnz() const {
  return storage_->nnz();
}

std::span<const KeyRun> Pattern::row(int64_t head, int64_t query) const {
  if (head < 0 || head >= num_heads() || query < 0 || query >= num_queries()) {
    fail("Pattern.row", "there is no head ", head, ", query ", query, " in the shape ", shape());
  }
  return storage_->row(head * num_queries() + query);
}

TensorView Pattern::run_offsets() const {
  return storage_->table().run_offsets;
}

TensorView Pattern::runs() const {
  return storage_->table().runs;
}

bool Pattern::operator==(const Pattern& other) const {
  const PatternStorage& a = *storage_;
  const PatternStorage& b = *other.storage_;
  if (a.shape != b.shape) return false;
  if (a.formulas.empty() && b.formulas.empty()) {
    return std::ranges::equal(a.table().all(), b.table().all()) &&
           std::ranges::equal(a.table().run_offsets.values<int64_t>(),
                              b.table().run_offsets.values<int64_t>());
  }
  const bool have_formulas = !a.formulas.empty() && !b.formulas.empty();
  for (int64_t head = 0; head < a.heads; ++head) {
    if (have_formulas && are_equivalent(*a.formulas[head], *b.formulas[head])) continue;
    if (nnz() != other.nnz() || !have_same_rows(a, b, head)) return false;
  }
  return true;
}

std::string to_string(const Pattern& pattern) {
  const int64_t possible = std::max<int64_t>(pattern.num_queries() * pattern.num_keys(), 1);
  std::array<char, 32> percent{};
  std::snprintf(percent.data(), percent.size(), "%.3g",
                100 * static_cast<double>(pattern.nnz()) / static_cast<double>(possible));
  return concat("Pattern(shape=", pattern.shape(), ", nnz=", pattern.nnz(),
                ", density=", percent.data(), "%)");
}

}  // namespace oarlock
