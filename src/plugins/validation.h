// Finding the mistakes in a user's definition when it loads, rather than in some later call.
#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::plugins {

/// Declares the dimensions that the inputs name, and throws if the definition cannot work.
void complete_and_validate(Operator& op);

/// Throws unless the backward operator, if there is one, can be called from the names alone.
void validate_backward(const Operator& op, const std::vector<Operator>& all);

}  // namespace oarlock::plugins
