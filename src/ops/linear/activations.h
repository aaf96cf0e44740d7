// The activations' names.
#pragma once

#include "base/choices.h"
#include "oarlock/linear.h"

namespace oarlock {

inline constexpr Choices<Activation, 5> kActivations{"activation",
                                                     {"none", "relu", "gelu", "gelu_tanh", "silu"}};

}  // namespace oarlock
