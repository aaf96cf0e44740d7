#include "plugins/plans.h"

#include <optional>
#include <utility>

#include "core/drivers.h"
#include "core/pattern/storage.h"
#include "core/weight/storage.h"
#include "oarlock/device.h"
#include "plugins/errors.h"
#include "plugins/values.h"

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

/// A plan goes before its `source`, so its release can wait for that one's readers.
std::shared_ptr<void> make_plan(const OarlockPlanner& planner, Device device,
                                const std::optional<DefiningTensors>& source) {
  void* made = nullptr;
  pass_on(planner.make(planner.context, &made));
  return {made, [source, device, release = planner.release](void* plan) {
            if (survives(device)) release(plan);
          }};
}

template <class Make>
const void* find_plan(PlanCache& cache, Device device, int32_t kind, Make make) {
  const int64_t place = int64_t{static_cast<int32_t>(device.kind)} << 32 | device.index;
  return cache.find_or_make<std::shared_ptr<void>>({"library", {place, kind}}, make).get();
}

const void* plan_in(PlanCache& cache, const DefiningTensors& source, Device device, int32_t kind,
                    const OarlockPlanner& planner) {
  return find_plan(cache, device, kind, [&] {
    std::shared_ptr<void> plan = make_plan(planner, device, source);
    synchronize(device);
    return plan;
  });
}

/// Gives an argument these parts, for as long as it lives.
class LentParts {
 public:
  LentParts(OarlockArgument& argument, const TensorView& first, const TensorView& second)
      : argument_(argument), before_(argument), parts_{to_abi(first), to_abi(second)} {
    argument.parts = parts_.data();
    argument.num_parts = static_cast<int32_t>(parts_.size());
  }
  LentParts(const LentParts&) = delete;
  LentParts& operator=(const LentParts&) = delete;
  ~LentParts() { argument_ = before_; }

 private:
  OarlockArgument& argument_;
  OarlockArgument before_;
  std::array<OarlockTensor, 2> parts_;
};

std::shared_ptr<void> make_from_parts(const OarlockPlanner& planner, Device device,
                                      OarlockArgument& argument, const TensorView& first,
                                      const TensorView& second) {
  const LentParts parts(argument, first, second);
  return make_plan(planner, device, std::nullopt);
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

const void* plan_from_host(const Pattern& pattern, Device device, int32_t kind,
                           const OarlockPlanner& planner, OarlockArgument& argument) {
  return find_plan(PatternStorage::of(pattern).plans, device, kind, [&] {
    return make_from_parts(planner, device, argument, pattern.run_offsets(), pattern.runs());
  });
}

const void* plan_from_host(const PackedWeight& weight, Device device, int32_t kind,
                           const OarlockPlanner& planner, OarlockArgument& argument) {
  return find_plan(*WeightStorage::of(weight).plans, device, kind, [&] {
    return make_from_parts(planner, device, argument, weight.values(), weight.scales());
  });
}

}  // namespace oarlock::plugins
