// What a pattern says of itself.
#include "oarlock/pattern.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/message.h"
#include "core/pattern/storage.h"

namespace oarlock {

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
  return storage_->nnz;
}

std::span<const KeyRun> Pattern::row(int64_t head, int64_t query) const {
  if (head < 0 || head >= num_heads() || query < 0 || query >= num_queries()) {
    fail("Pattern.row", "there is no head ", head, ", query ", query, " in the shape ", shape());
  }
  return storage_->row(head * num_queries() + query);
}

TensorView Pattern::run_offsets() const {
  return storage_->run_offsets;
}

TensorView Pattern::runs() const {
  return storage_->runs;
}

bool Pattern::operator==(const Pattern& other) const {
  const auto same = [](auto a, auto b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  };
  const PatternStorage& a = *storage_;
  const PatternStorage& b = *other.storage_;
  return a.shape == b.shape && same(a.runs.values<int32_t>(), b.runs.values<int32_t>()) &&
         same(a.run_offsets.values<int64_t>(), b.run_offsets.values<int64_t>());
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
