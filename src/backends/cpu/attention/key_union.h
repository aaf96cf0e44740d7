// The union of a panel's rows, with the rows that attend to each key.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/attention/plan.h"
#include "ops/attention/row_sweep.h"

namespace oarlock::cpu {

/// A run whose step is the pattern's dilation costs the same at any length. Other runs are taken
/// key by key. Keeps its scratch from one panel to the next.
class KeyUnion {
 public:
  /// At most 32 rows. The spans are valid until the next call.
  std::span<const Span> of(std::span<const std::span<const KeyRun>> rows, int64_t keys,
                           int32_t dilation);

 private:
  attention::RowSweep<32> sweep_;
  std::vector<Span> spans_;
};

}  // namespace oarlock::cpu
