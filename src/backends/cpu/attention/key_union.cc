#include "backends/cpu/attention/key_union.h"

#include "base/parallel.h"
#include "ops/attention/dilation.h"

namespace oarlock::cpu {

std::span<const Span> KeyUnion::of(std::span<const std::span<const KeyRun>> rows, int64_t keys,
                                   int32_t dilation) {
  const attention::Axis places(keys, dilation);
  for (uint64_t row = 0; row < rows.size(); ++row) {
    for (const KeyRun run : rows[row]) {
      if (run.step == dilation && run.count > 2) {
        const uint64_t first = places.place_of(run.start);
        sweep_.add_interval(row, first, first + run.count);
        continue;
      }
      for (int32_t i = 0; i < run.count; ++i) {
        sweep_.add_place(row, places.place_of(run.start + i * run.step));
      }
    }
  }
  spans_.clear();
  const auto add = [&](int64_t first, int64_t end, const auto& attending) {
    spans_.push_back({{places.index_at(first), static_cast<int32_t>(end - first), dilation},
                      static_cast<uint32_t>(attending.to_ulong())});
  };
  sweep_.sweep(add, [] { stop_if_interrupted(); });
  return spans_;
}

}  // namespace oarlock::cpu
