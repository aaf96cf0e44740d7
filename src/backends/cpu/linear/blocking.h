// How a product is cut into tasks, and a task into pieces that fit the caches.
//
// No result depends on any of this: each output is its blocks' sums, added in order.
#pragma once

#include <cstdint>

#include "backends/cpu/linear/micro_kernels.h"
#include "core/weight/storage.h"

namespace oarlock::cpu {

enum class WeightAccess {
  kPanels,             ///< packed, beforehand or at the start of the call
  kCopied,             ///< each task copies a block at a time into panels
  kInPlace,            ///< row-major floats, read once, a few lines at a time
  kInPlaceTransposed,  ///< column-major floats, read once, a panel at a time
};

struct Blocking {
  Blocking(int64_t rows, int64_t panels, const PanelLayout& layout, const Multiplier& multiplier,
           WeightAccess access);

  int threads;
  /// A task is this many rows of x times this many panels.
  int64_t task_rows;
  int64_t task_panels;
  int64_t row_tasks;
  int64_t panel_tasks;
  /// A task takes all its panels over this many lines before it goes on to the next.
  int64_t chunk_lines;
  int64_t tile_panels;
};

/// For a weight of floats that is not packed.
WeightAccess choose_access(int64_t rows, int64_t stride, int64_t step);

}  // namespace oarlock::cpu
