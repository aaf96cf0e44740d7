// The contracts of sparse attention and of its gradient.
#pragma once

#include "oarlock/operator.h"

namespace oarlock::attention {

inline constexpr const char* kForward = "sparse_attention";
inline constexpr const char* kBackward = "sparse_attention_backward";

/// Places in the lists of arguments. Backward's start with forward's.
enum InputPlace { kQ, kK, kV, kPattern, kKeyMask, kGrad, kOut, kLse, kGradLse };
enum AttributePlace { kScale };

Operator forward_definition();
Operator backward_definition();

}  // namespace oarlock::attention
