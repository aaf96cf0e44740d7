// Outputs that the caller supplies.
#pragma once

#include <span>
#include <string_view>

#include "core/call.h"

namespace oarlock {

void check_output_count(std::string_view who, size_t wanted, size_t count);

/// Gives each wanted result its output. Throws unless those are of the results' types, on the
/// call's device, and safe to write.
void take_given_outputs(Call& call, std::span<const AnyArray> outputs);

/// Leaves a result's values in the array that was given for it, if they are not there yet.
void deliver(std::string_view who, Result& result);

/// Throws, unless a sparse output is in order. It returns it with plain indices.
AnyArray checked_out(std::string_view who, const AnyArray& out);

[[noreturn]] void refuse_pattern_of_out(std::string_view who);

}  // namespace oarlock
