// Bringing arguments into the form that a library's kernel asked for, and its results back.
#pragma once

#include <array>
#include <string_view>

#include "oarlock/abi.h"
#include "oarlock/operator.h"

namespace oarlock::plugins {

/// The integers of the input `name` in `dtype`, which is int32 or int64. Throws if one does not
/// fit.
Tensor with_index_type(std::string_view who, std::string_view name, const TensorView& indices,
                       DType dtype);

using DefiningTensors = std::array<Tensor, 2>;

/// Each is copied to a device once, and kept there for as long as its original lives.
const DefiningTensors& defining_tensors(const Pattern& pattern, Device device);
const DefiningTensors& defining_tensors(const PackedWeight& weight, Device device);

/// A library's own plan, likewise.
const void* plan_of(const Pattern& pattern, Device device, int32_t kind,
                    const OarlockPlanner& planner);
const void* plan_of(const PackedWeight& weight, Device device, int32_t kind,
                    const OarlockPlanner& planner);

/// Writes the values of `result` into the caller's array. Throws first if their patterns differ.
void write_into(std::string_view who, const AnyArray& result, const AnyArray& given);

}  // namespace oarlock::plugins
