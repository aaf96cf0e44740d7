// The contracts of the inverse, of its form with verdicts, and of its gradient.
#pragma once

#include "oarlock/operator.h"

namespace oarlock::inversion {

inline constexpr const char* kForward = "inverse";
inline constexpr const char* kWithVerdicts = "inverse_ex";
inline constexpr const char* kBackward = "inverse_backward";

/// Places in backward's list of inputs.
enum InputPlace { kY, kGrad };

Operator forward_definition();
Operator verdicts_definition();
Operator backward_definition();

/// The plain kernels that define it, for every element type.
std::vector<Kernel> reference_kernels();

}  // namespace oarlock::inversion
