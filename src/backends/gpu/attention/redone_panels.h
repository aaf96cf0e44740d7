// Counting the panels that the row path does again.
//
// That mends any panel whose sums are not finite, so it would also hide a fault in the panel path
// or in the chip. A panel that read nothing to account for its sums is therefore counted apart.
#pragma once

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

struct RedonePanels {
  AtomicWord all;
  /// Those whose inputs were finite, and whose scores were not huge.
  AtomicWord unexplained;
};

/// On this device, since the library was loaded. Only attention.cu has panels.
[[maybe_unused]] static __device__ RedonePanels redone_panels;

/// Looks for what accounts for a panel's sums not being finite.
template <class T, Pass kPass>
class PanelAudit {
 public:
  OARLOCK_DEVICE PanelAudit(const Job<T>& job, Head head) : job_(job), head_(head) {}

  /// The whole warp must ask.
  [[nodiscard]] OARLOCK_DEVICE bool explains(const Task& task) const {
    const PlanView& plan = job_.plan;
    bool found = false;
    for (int bit = lane_index(); bit < plan.panel_height && !found; bit += kWarp) {
      const int32_t row = plan.panel_rows[task.owner * plan.panel_height + bit];
      found = row >= 0 && (kPass == Pass::kKeys ? key_spoils(row) : query_spoils(row));
    }
    if (ballot(found) != 0) return true;
    for (int part = 0; part <= task.stretches; ++part) {
      const bool is_list = part == task.stretches;
      const Stretch stretch =
          is_list ? Stretch{0, task.listed, 0} : plan.stretches[task.first_stretch + part];
      for (int place = lane_index(); place < stretch.count && !found; place += kWarp) {
        const Listed own(plan, task.skipped + place);
        const int32_t column = is_list
                                   ? plan.panel_columns[task.first_listed + own.entry] + own.offset
                                   : stretch.start + place * stretch.step;
        found = kPass == Pass::kKeys ? query_spoils(column) : key_spoils(column);
      }
    }
    return ballot(found) != 0;
  }

 private:
  using Sum = SumOf<T>;

  [[nodiscard]] OARLOCK_DEVICE bool key_spoils(int32_t key) const {
    const auto& vectors = kPass == Pass::kKeys ? job_.rows : job_.columns;
    return !job_.hides(head_, key) && (spoils(vectors[0], key) || spoils(vectors[1], key));
  }

  [[nodiscard]] OARLOCK_DEVICE bool query_spoils(int32_t query) const {
    if (spoils(kPass == Pass::kKeys ? job_.columns[0] : job_.rows[0], query)) return true;
    if (kPass == Pass::kForward) return bias_spoils(query) || table_spoils();
    // All else that the backward pass reads of a query shows in its summary.
    const Summary<Sum> summary = job_.summaries[job_.place_of(head_, query, job_.queries)];
    return !is_finite(summary.mean) || !(summary.lse > -infinity<Sum>());
  }

  [[nodiscard]] OARLOCK_DEVICE bool table_spoils() const {
    const Table<Sum>& table = job_.adjustments.table;
    OARLOCK_ROLLED
    for (int64_t entry = 0; table.values != nullptr && entry < table.entries(); ++entry) {
      if (!(table.of(head_)[entry] < infinity<Sum>())) return true;
    }
    return false;
  }

  /// A bias of -inf does not.
  [[nodiscard]] OARLOCK_DEVICE bool bias_spoils(int32_t query) const {
    const Matrices<T>& bias = job_.adjustments.bias;
    if (bias.data == nullptr) return false;
    const Places& pattern = job_.pattern;
    const int64_t line = job_.line_of(head_, query);
    for (int64_t run = pattern.offsets[line]; run < pattern.offsets[line + 1]; ++run) {
      const T* values = bias.start(head_) + pattern.pairs_before[run] * bias.row_stride;
      OARLOCK_ROLLED
      for (int pair = 0; pair < pattern.runs[run].count; ++pair) {
        if (!(widen(values[pair * bias.row_stride]) < infinity<Sum>())) return true;
      }
    }
    return false;
  }

  [[nodiscard]] OARLOCK_DEVICE bool spoils(const Matrices<T>& from, int32_t row) const {
    const T* values = from.start(head_) + from.position_of(row) * from.row_stride;
    OARLOCK_ROLLED
    for (int item = 0; item < from.width; ++item) {
      if (!is_finite(widen(values[item * from.column_stride]))) return true;
    }
    return false;
  }

  const Job<T>& job_;
  Head head_;
};

/// By one whole warp.
template <Pass kPass, class T>
OARLOCK_DEVICE void count_redone_panel(const Job<T>& job, const Task& task, Head head,
                                       uint32_t reasons) {
  const bool is_explained =
      (reasons & kHasHugeScores) != 0 || PanelAudit<T, kPass>(job, head).explains(task);
  if (lane_index() != 0) return;
  atomicAdd(&redone_panels.all, AtomicWord{1});
  if (!is_explained) atomicAdd(&redone_panels.unexplained, AtomicWord{1});
}

}  // namespace oarlock::gpu::attention
