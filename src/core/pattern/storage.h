// What a Pattern holds, and the one way to make it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "core/pattern/runs.h"
#include "core/plan_cache.h"
#include "oarlock/pattern.h"

namespace oarlock {

/// [B, H, Lq, Lk] is the most.
inline constexpr int kMaxPatternRank = 4;

struct detail::PatternStorage {
  PatternStorage(const Dims& shape, Tensor run_offsets, Tensor runs, int64_t nnz);

  static const PatternStorage& of(const Pattern& pattern) { return *pattern.storage_; }
  static Pattern wrap(std::shared_ptr<const PatternStorage> storage) {
    return Pattern(std::move(storage));
  }

  /// Rows count through all the heads.
  [[nodiscard]] std::span<const KeyRun> row(int64_t index) const {
    return {first_run + offsets[index], first_run + offsets[index + 1]};
  }

  Dims shape;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t nnz;
  Tensor run_offsets;
  Tensor runs;
  const int64_t* offsets;
  const KeyRun* first_run;
  mutable PlanCache plans;
};

using detail::PatternStorage;

/// Throws unless a pattern may have this shape.
void check_pattern_shape(std::string_view who, const Dims& shape);

/// Writes the keys of one head's query, rising.
using RowMaker = std::function<void(int64_t head, int64_t query, RunWriter& row)>;

struct BuildEstimate {
  /// The entries that all the rows will read, which sets the number of threads.
  double entries = 0;
  /// The runs that will surely be written, so that too many are refused before any is.
  double runs = 0;
};

/// Makes the rows in parallel. Each thread calls its own copy of `make_row`, which may so keep
/// scratch in its captures.
Pattern build_pattern(std::string_view who, const Dims& shape, BuildEstimate estimate,
                      const RowMaker& make_row);

}  // namespace oarlock
