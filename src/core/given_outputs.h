// Checks on outputs that the caller supplies.
#pragma once

#include <span>

#include "core/contract.h"
#include "oarlock/operator.h"

namespace oarlock {

/// Throws unless `outputs` are of the call's types, on the inputs' device, and safe to write.
void check_given_outputs(const Operator& op, const Arguments& arguments, const CheckedCall& call,
                         std::span<const MutableTensorView> outputs);

/// Likewise. An array may hold the very elements of an input that has its storage and shape.
void check_given_arrays(const Operator& op, const RuledCall& call,
                        std::span<const AnyArray> outputs);

void check_output_count(const Operator& op, size_t wanted, size_t count);

}  // namespace oarlock
