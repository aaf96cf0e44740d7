#include "backends/cpu/attention/schedule.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/attention/list_plan.h"
#include "backends/cpu/attention/ranged_pattern.h"
#include "base/parallel.h"
#include "core/layout.h"

namespace oarlock::cpu {
namespace {

double work_of(std::span<const Bundle> bundles) {
  double work = 0;
  for (const Bundle& bundle : bundles) {
    work += static_cast<double>(bundle.plan->work);
  }
  return work;
}

}  // namespace

Schedule::Schedule(const attention::Geometry& geometry, const ChosenKeys* chosen, int lanes)
    : geometry_(geometry), lanes_(lanes) {
  if (geometry.batches == 0 || geometry.heads == 0 || geometry.queries == 0) return;
  chosen != nullptr ? plan_chosen(*chosen) : plan_pattern();
}

bool Schedule::has_thin_products() const {
  return geometry_.head_size >= kNarrowestThinHead && geometry_.head_size <= kWidestThinHead;
}

void Schedule::plan_pattern() {
  const bool is_as_given = geometry_.pattern != nullptr && !geometry_.has_ranges();
  const PatternStorage& pattern = PatternStorage::of(
      is_as_given ? *geometry_.pattern : pattern_.emplace(pattern_within_ranges(geometry_)));
  const attention::HeadMap heads(leading_dims(pattern.shape, 2), geometry_.heads,
                                 geometry_.heads_per_kv);
  const int64_t bundle = heads.is_shared() ? geometry_.heads_per_kv : 1;
  const int64_t rows = bundle * geometry_.queries;
  if (has_thin_products() && is_thin(pattern, rows)) thin_rows_ = static_cast<int>(rows);
  add_bundles(plan_for(pattern, lanes_, bundle), heads);
}

void Schedule::plan_chosen(const ChosenKeys& chosen) {
  const int64_t rows = chosen.sharing_rows();
  const bool makes_panels = lists_make_panels(chosen);
  if (makes_panels && has_thin_products() && rows < int64_t{kPanelVectors} * lanes_) {
    thin_rows_ = static_cast<int>(rows);
  }
  of_lists_ = plan_lists(chosen, geometry_.queries, lanes_, makes_panels,
                         geometry_.batches * geometry_.heads / rows);
  add_bundles(of_lists_, chosen.head_map());
}

void Schedule::add_bundles(const Plan& plan, const attention::HeadMap& heads) {
  const attention::Geometry& in = geometry_;
  const int64_t bundle = heads.is_shared() ? in.heads_per_kv : 1;
  heads_differ_ = plan.size() > 1;
  bundles_per_kv_head_ = in.heads_per_kv / bundle;
  bundles_.reserve(in.batches * in.heads / bundle);
  int64_t pieces = 0;
  for (int64_t batch = 0; batch < in.batches; ++batch) {
    for (int64_t head = 0; head < in.heads; head += bundle) {
      const HeadPlan& own = plan[heads.of(batch, head)];
      bundles_.push_back({batch, batch * in.kv_heads + head / in.heads_per_kv, head, bundle, &own,
                          pieces, partial_rows_});
      pieces += std::ssize(own.pieces);
      partial_rows_ += own.partial_rows;
      work_ += static_cast<double>(own.work);
      scattered_pairs_ += static_cast<double>(own.scattered_pairs);
    }
  }
}

ProductSizes Schedule::product_sizes(const attention::Geometry& in) const {
  return {in.head_size, in.value_size, in.keys, in.queries * in.heads_per_kv, thin_rows_};
}

std::span<const Bundle> Schedule::bundles_of(Interval key_heads) const {
  return bundles().subspan(key_heads.first * bundles_per_kv_head_,
                           key_heads.size() * bundles_per_kv_head_);
}

Interval Schedule::pieces_of(Interval key_heads) const {
  const std::span<const Bundle> own = bundles_of(key_heads);
  if (own.empty()) return {0, 0};
  return {own.front().first_piece, own.back().first_piece + std::ssize(own.back().plan->pieces)};
}

std::pair<Place, Piece> Schedule::piece_at(int64_t index) const {
  const auto started = [index](const Bundle& bundle) { return bundle.first_piece <= index; };
  const Bundle& bundle = *(std::partition_point(bundles_.begin(), bundles_.end(), started) - 1);
  const Piece& piece = bundle.plan->pieces[index - bundle.first_piece];
  return {{&bundle, &bundle.plan->groups[piece.group], piece.keys}, piece};
}

int Schedule::threads(int products) const {
  const double vectors = (geometry_.head_size + geometry_.value_size) / (2.0 * lanes_);
  return threads_for(work_ * products * 2 * (vectors + 1));
}

std::vector<Stripe> Schedule::stripes_of(Interval key_heads, int threads) const {
  std::vector<Stripe> stripes;
  if (geometry_.queries == 0 && geometry_.keys == 0) return stripes;
  const double share = work_of(bundles_of(key_heads)) / threads;
  // Heads that are too few to give each thread one more are cut up, and so are heavy ones.
  const auto left_over = static_cast<int>(key_heads.size() % threads);
  for (int64_t head = key_heads.first; head < key_heads.end; ++head) {
    const std::span<const Bundle> own = bundles_of({head, head + 1});
    int parts = own.empty() ? 1 : static_cast<int>(std::lround(work_of(own) / share));
    if (!own.empty() && head >= key_heads.end - left_over) {
      parts = std::max(parts, threads / left_over);
    }
    const std::vector<KeyRange> ranges =
        parts > 1 ? split_keys(own[0].plan->groups, parts) : std::vector<KeyRange>(1);
    for (int part = 0; part < std::ssize(ranges); ++part) {
      stripes.push_back({head, ranges[part], part, static_cast<int>(ranges.size())});
    }
  }
  return stripes;
}

}  // namespace oarlock::cpu
