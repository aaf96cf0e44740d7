// What a definition can say of an input, an output or an option, beside its name and shape.
#pragma once

#include <cstdint>

#include "oarlock/abi.h"

namespace oarlock::extension {

enum InputFlags : uint32_t { kOptional = OARLOCK_OPERAND_OPTIONAL, kList = OARLOCK_OPERAND_LIST };

constexpr InputFlags operator|(InputFlags some, InputFlags others) {
  return static_cast<InputFlags>(uint32_t{some} | uint32_t{others});
}

namespace trait {

using extension::kList;
using extension::kOptional;

/// It is a Pattern.
inline constexpr InputFlags kPattern{OARLOCK_OPERAND_PATTERN};
/// It may be a PackedWeight.
inline constexpr InputFlags kPackable{OARLOCK_OPERAND_PACKABLE};
/// It may be sparse. Even if it is dense, it comes in its own shape.
inline constexpr InputFlags kAnyStorage{OARLOCK_OPERAND_ANY_STORAGE};
/// Its batch dimensions, and those with a "?" after their names, may be left out or be 1.
inline constexpr InputFlags kBroadcasts{OARLOCK_OPERAND_BROADCASTS};
/// For the first input: slices along its first dimension, which has a "?", are independent.
inline constexpr InputFlags kBatched{OARLOCK_OPERAND_BATCHED};
/// An output for which the caller may give one of the inputs.
inline constexpr InputFlags kInPlace{OARLOCK_OPERAND_IN_PLACE};

// Each of these replaces the call's type.

/// It keeps its own type, and may be a plain number.
inline constexpr InputFlags kAnyType{OARLOCK_OPERAND_ANY_TYPE};
/// The call's type, where integers and booleans stand for float64. The kernel converts them.
inline constexpr InputFlags kFromIntegers{OARLOCK_OPERAND_FROM_INTEGERS};
/// Booleans, or integers of any type.
inline constexpr InputFlags kMask{OARLOCK_OPERAND_MASK};
/// int32 or int64. On the CPU, other integers are converted.
inline constexpr InputFlags kIndices{OARLOCK_OPERAND_INDICES};
/// The call's type, but float32 if that has 16 bits.
inline constexpr InputFlags kSums{OARLOCK_OPERAND_SUMS};
/// The call's type or float32, so that autocast need not round it.
inline constexpr InputFlags kUnrounded{OARLOCK_OPERAND_UNROUNDED};
/// The call's type or, if that is complex, its parts'.
inline constexpr InputFlags kReal{OARLOCK_OPERAND_REAL};

/// An option that must be finite in the type of the call's sums.
inline constexpr InputFlags kFinite{OARLOCK_OPERAND_FINITE};

}  // namespace trait
}  // namespace oarlock::extension
