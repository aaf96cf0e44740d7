// Rows of keys, listed as runs, and the one way to list them.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/pattern/runs.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// Copies share their memory.
struct RunTable {
  RunTable(Tensor run_offsets, Tensor runs);

  [[nodiscard]] std::span<const KeyRun> rows(int64_t first, int64_t count) const {
    return {first_run + offsets[first], first_run + offsets[first + count]};
  }
  [[nodiscard]] std::span<const KeyRun> row(int64_t index) const { return rows(index, 1); }
  [[nodiscard]] std::span<const KeyRun> all() const { return rows(0, run_offsets.size() - 1); }

  Tensor run_offsets;
  Tensor runs;
  const int64_t* offsets;
  const KeyRun* first_run;
};

int64_t count_keys(std::span<const KeyRun> runs);

/// For each of the runs, and for their end, the keys before it.
std::vector<int64_t> pairs_before(std::span<const KeyRun> runs);

/// Writes the keys of one head's query, rising.
using RowMaker = std::function<void(int64_t head, int64_t query, RunWriter& row)>;

struct BuildEstimate {
  /// The entries that all the rows will read, which sets the number of threads.
  double entries = 0;
  /// The runs that will be written, so that too many are refused before any is.
  double runs = 0;
};

/// Makes the rows in parallel. Each thread calls its own copy of `make_row`, which may so keep
/// scratch in its captures.
RunTable build_table(int64_t heads, int64_t queries, BuildEstimate estimate,
                     const RowMaker& make_row);

/// About how many runs build_table would write, going by a few rows.
double sample_runs(int64_t heads, int64_t queries, const RowMaker& make_row);

/// One of `samples` places below `count`. They are spread over it, but at no even step, which a
/// pattern's own period might share.
int64_t sample_place(int64_t sample, int64_t samples, int64_t count);

/// Throws MemoryError, with the size, unless this much could be allocated. It touches no page.
void require_room(double bytes);

}  // namespace oarlock
