// Patterns and packed weights on a library's device, and the plans that it makes of them.
#pragma once

#include <array>

#include "oarlock/abi.h"
#include "oarlock/operator.h"

namespace oarlock::plugins {

using DefiningTensors = std::array<Tensor, 2>;

/// Each is copied to a device once, and kept there for as long as its original lives.
const DefiningTensors& defining_tensors(const Pattern& pattern, Device device);
const DefiningTensors& defining_tensors(const PackedWeight& weight, Device device);

/// A library's own plan, likewise.
const void* plan_of(const Pattern& pattern, Device device, int32_t kind,
                    const OarlockPlanner& planner);
const void* plan_of(const PackedWeight& weight, Device device, int32_t kind,
                    const OarlockPlanner& planner);

/// The same, with no copy and no wait. While the planner runs, `argument` has its parts on the CPU.
const void* plan_from_host(const Pattern& pattern, Device device, int32_t kind,
                           const OarlockPlanner& planner, OarlockArgument& argument);
const void* plan_from_host(const PackedWeight& weight, Device device, int32_t kind,
                           const OarlockPlanner& planner, OarlockArgument& argument);

}  // namespace oarlock::plugins
