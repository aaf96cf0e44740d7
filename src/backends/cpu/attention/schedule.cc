#include "backends/cpu/attention/schedule.h"

#include <algorithm>
#include <cmath>

#include "base/parallel.h"

namespace oarlock::cpu {

Schedule::Schedule(const attention::Geometry& geometry, int lanes)
    : geometry_(geometry), lanes_(lanes) {
  if (geometry.batches == 0 || geometry.heads == 0 || geometry.queries == 0) return;
  const int64_t bundle = geometry.heads_share_pattern() ? geometry.heads_per_kv : 1;
  bundles_per_kv_head_ = geometry.heads_per_kv / bundle;
  const Plan& plan = plan_for(geometry.pattern, lanes, bundle);
  bundles_.reserve(geometry.batches * geometry.heads / bundle);
  for (int64_t batch = 0; batch < geometry.batches; ++batch) {
    for (int64_t head = 0; head < geometry.heads; head += bundle) {
      const HeadPlan& own = plan[geometry.pattern_head(batch, head)];
      bundles_.push_back({batch, head / geometry.heads_per_kv, head, &own, pieces_, partial_rows_});
      pieces_ += std::ssize(own.pieces);
      partial_rows_ += own.partial_rows;
      work_ += static_cast<double>(own.work);
    }
  }
}

std::span<const Bundle> Schedule::bundles_of(int64_t batch, int64_t kv_head) const {
  return bundles().subspan((batch * geometry_.kv_heads + kv_head) * bundles_per_kv_head_,
                           bundles_per_kv_head_);
}

const Bundle& Schedule::bundle_of_piece(int64_t piece) const {
  const auto started = [piece](const Bundle& bundle) { return bundle.first_piece <= piece; };
  return *(std::partition_point(bundles_.begin(), bundles_.end(), started) - 1);
}

int Schedule::threads(int products) const {
  const double vectors = (geometry_.head_size + geometry_.value_size) / (2.0 * lanes_);
  return threads_for(work_ * products * 2 * (vectors + 1));
}

std::vector<Stripe> Schedule::stripes(int threads) const {
  std::vector<Stripe> stripes;
  if (geometry_.queries == 0 && geometry_.keys == 0) return stripes;
  const int64_t count = geometry_.batches * geometry_.kv_heads;
  // Heads that are too few to give each thread one more are cut up, and so are heavy ones.
  const auto left_over = static_cast<int>(count % threads);
  for (int64_t index = 0; index < count; ++index) {
    const int64_t batch = index / geometry_.kv_heads;
    const int64_t kv_head = index % geometry_.kv_heads;
    const std::span<const Bundle> own = bundles_of(batch, kv_head);
    double work = 0;
    for (const Bundle& bundle : own) {
      work += static_cast<double>(bundle.plan->work);
    }
    int parts = own.empty() ? 1 : static_cast<int>(std::lround(work / work_ * threads));
    if (!own.empty() && index >= count - left_over) parts = std::max(parts, threads / left_over);
    const std::vector<KeyRange> ranges =
        parts > 1 ? split_keys(own[0].plan->groups, parts) : std::vector<KeyRange>(1);
    for (int part = 0; part < std::ssize(ranges); ++part) {
      stripes.push_back({batch, kv_head, ranges[part], part, static_cast<int>(ranges.size())});
    }
  }
  return stripes;
}

}  // namespace oarlock::cpu
