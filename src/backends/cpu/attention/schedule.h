// Turning a call's plans into tasks for threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/attention/plan.h"
#include "ops/attention/problem.h"

namespace oarlock::cpu {

/// Heads of one batch item that are planned together.
struct Bundle {
  int64_t batch;
  int64_t kv_head;
  int64_t first_head;
  const HeadPlan* plan;
  /// How many of each the bundles before it have.
  int64_t first_piece;
  int64_t first_partial_row;
};

/// A task of the backward pass. It alone writes dk and dv for `keys` of one head of keys, and dq for
/// its share of the groups of that head's bundles.
///
/// A stripe that holds a whole head forms five products for each pair. Narrower ones form two of
/// them twice, for pairs whose query and key have different owners. Either way each gradient gets
/// the same terms in the same order, so the cut may follow the number of threads.
struct Stripe {
  int64_t batch;
  int64_t kv_head;
  KeyRange keys;
  int part;
  int parts;

  /// Whether it owns the group that starts `work_before` into a plan.
  [[nodiscard]] bool owns(int64_t work_before, const HeadPlan& plan) const {
    return static_cast<int>(static_cast<double>(work_before) / static_cast<double>(plan.work + 1) *
                            parts) == part;
  }
};

class Schedule {
 public:
  Schedule(const attention::Geometry& geometry, int lanes);

  [[nodiscard]] std::span<const Bundle> bundles() const { return bundles_; }
  [[nodiscard]] std::span<const Bundle> bundles_of(int64_t batch, int64_t kv_head) const;

  /// The tasks of the forward pass, and the rows of unfinished sums that they leave.
  [[nodiscard]] int64_t pieces() const { return pieces_; }
  [[nodiscard]] int64_t partial_rows() const { return partial_rows_; }
  [[nodiscard]] const Bundle& bundle_of_piece(int64_t piece) const;

  /// The threads worth using, if a pair takes this many products (2 forward, 5 backward).
  [[nodiscard]] int threads(int products) const;

  [[nodiscard]] std::vector<Stripe> stripes(int threads) const;

 private:
  const attention::Geometry& geometry_;
  int lanes_;
  int64_t bundles_per_kv_head_ = 0;
  std::vector<Bundle> bundles_;
  int64_t pieces_ = 0;
  int64_t partial_rows_ = 0;
  double work_ = 0;
};

}  // namespace oarlock::cpu
