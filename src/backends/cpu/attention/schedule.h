// Turning a call's plans into tasks for threads.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/attention/chosen_keys.h"
#include "backends/cpu/attention/plan.h"
#include "backends/cpu/attention/products.h"
#include "ops/attention/problem.h"

namespace oarlock::cpu {

// Below, a `key_head` counts the heads of k and v through the whole batch.

/// Heads of one batch item that are planned together.
struct Bundle {
  int64_t batch;
  int64_t key_head;
  int64_t first_head;
  int64_t heads;
  const HeadPlan* plan;
  /// How many of each the bundles before it have.
  int64_t first_piece;
  int64_t first_partial_row;
};

/// Where a task is: its heads, its rows and its keys.
struct Place {
  /// The start of one of the group's rows, in a tensor with a row for each query.
  template <class T>
  [[nodiscard]] T* row_in(const attention::Heads<T>& tensor, int row) const {
    const PlanRow own = group->rows[row];
    return tensor.row(bundle->batch, bundle->first_head + own.head, own.query);
  }

  const Bundle* bundle = nullptr;
  const Group* group = nullptr;
  KeyRange keys{};
};

/// A task of the backward pass. It alone writes dk and dv for `keys` of one head of keys, and dq
/// for its share of the groups of that head's bundles.
///
/// A stripe that holds a whole head forms five products for each pair. Narrower ones form two of
/// them twice, for pairs whose query and key have different owners. Either way each gradient gets
/// the same terms in the same order, so the cut may follow the number of threads.
struct Stripe {
  int64_t key_head;
  KeyRange keys;
  int part;
  int parts;

  /// Whether it owns that one of so many lots.
  [[nodiscard]] bool owns(int lot, int lots) const { return int64_t{lot} * parts / lots == part; }
};

/// A plan's groups are cut into lots of about equal work. This is the lot of the group that starts
/// `work_before` into it.
inline int lot_of(int64_t work_before, const HeadPlan& plan, int lots) {
  return static_cast<int>(static_cast<double>(work_before) / static_cast<double>(plan.work + 1) *
                          lots);
}

class Schedule {
 public:
  /// `chosen` is null unless the call has indices.
  Schedule(const attention::Geometry& geometry, const ChosenKeys* chosen, int lanes);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  /// `in` is the call's own, or the same without values.
  [[nodiscard]] ProductSizes product_sizes(const attention::Geometry& in) const;
  [[nodiscard]] bool heads_differ() const { return heads_differ_; }

  [[nodiscard]] std::span<const Bundle> bundles() const { return bundles_; }
  [[nodiscard]] std::span<const Bundle> bundles_of(Interval key_heads) const;

  [[nodiscard]] double work() const { return work_; }
  [[nodiscard]] double scattered_pairs() const { return scattered_pairs_; }
  /// The threads worth using, if a pair takes this many products (2 forward, 5 backward).
  [[nodiscard]] int threads(int products) const;

  /// The tasks of the forward pass, and the rows of unfinished sums that they leave.
  [[nodiscard]] Interval pieces_of(Interval key_heads) const;
  [[nodiscard]] std::pair<Place, Piece> piece_at(int64_t index) const;
  [[nodiscard]] int64_t partial_rows() const { return partial_rows_; }

  /// The tasks of the backward pass.
  [[nodiscard]] std::vector<Stripe> stripes_of(Interval key_heads, int threads) const;

 private:
  void plan_pattern();
  void plan_chosen(const ChosenKeys& chosen);
  void add_bundles(const Plan& plan, const attention::HeadMap& heads);
  [[nodiscard]] bool has_thin_products() const;

  const attention::Geometry& geometry_;
  int lanes_;
  /// Whichever of these the plan belongs to.
  std::optional<Pattern> pattern_;
  Plan of_lists_;
  bool heads_differ_ = false;
  int thin_rows_ = 0;
  int64_t bundles_per_kv_head_ = 0;
  std::vector<Bundle> bundles_;
  int64_t partial_rows_ = 0;
  double work_ = 0;
  double scattered_pairs_ = 0;
};

}  // namespace oarlock::cpu
