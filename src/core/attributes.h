// Holding attributes to their slots.
#pragma once

#include "core/contract.h"

namespace oarlock {

/// Throws unless `given` fits its slot, in a call of this element type. It gives one that was left
/// out its default, and makes a float of an integer that stands for one.
void settle_attribute(const Contract& op, const AttributeSlot& slot, Attribute& given, DType dtype);

}  // namespace oarlock
