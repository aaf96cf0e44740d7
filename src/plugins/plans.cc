#include "plugins/plans.h"

#include <utility>

#include "core/drivers.h"
#include "core/pattern/storage.h"
#include "core/weight/storage.h"
#include "oarlock/device.h"
#include "plugins/errors.h"

namespace oarlock::plugins {
namespace {

template <class Read>
const DefiningTensors& kept_on(Device device, PlanCache& cache, Read read) {
  const PlanCache::Key key{"definition", {static_cast<int64_t>(device.kind), device.index}};
  return cache.find_or_make<DefiningTensors>(key, [&] {
    // They outlast the caller's stream and memory.
    const Loan none(device, nullptr, nullptr);
    const auto [first, second] = read();
    DefiningTensors copies{to_device(first, device), to_device(second, device)};
    // Later calls may come on other streams.
    synchronize(device);
    return copies;
  });
}

/// The plan goes before the tensors that it was made from, so its release can wait for their
/// readers.
const void* plan_in(PlanCache& cache, const DefiningTensors& source, Device device, int32_t kind,
                    const OarlockPlanner& planner) {
  const int64_t place = int64_t{static_cast<int32_t>(device.kind)} << 32 | device.index;
  const auto make = [&] {
    void* made = nullptr;
    pass_on(planner.make(planner.context, &made));
    std::shared_ptr<void> owned(made, [source, device, release = planner.release](void* plan) {
      if (survives(device)) release(plan);
    });
    synchronize(device);
    return owned;
  };
  return cache.find_or_make<std::shared_ptr<void>>({"library", {place, kind}}, make).get();
}

}  // namespace

const DefiningTensors& defining_tensors(const Pattern& pattern, Device device) {
  return kept_on(device, PatternStorage::of(pattern).plans,
                 [&] { return std::pair(pattern.run_offsets(), pattern.runs()); });
}

const DefiningTensors& defining_tensors(const PackedWeight& weight, Device device) {
  return kept_on(device, *WeightStorage::of(weight).plans,
                 [&] { return std::pair(weight.values(), weight.scales()); });
}

const void* plan_of(const Pattern& pattern, Device device, int32_t kind,
                    const OarlockPlanner& planner) {
  return plan_in(PatternStorage::of(pattern).plans, defining_tensors(pattern, device), device, kind,
                 planner);
}

const void* plan_of(const PackedWeight& weight, Device device, int32_t kind,
                    const OarlockPlanner& planner) {
  return plan_in(*WeightStorage::of(weight).plans, defining_tensors(weight, device), device, kind,
                 planner);
}

}  // namespace oarlock::plugins
