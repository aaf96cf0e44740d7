// Holding attributes to their slots.
#pragma once

#include "oarlock/operator.h"

namespace oarlock {

/// Throws unless `given` fits its slot, in a call of this element type.
void check_attribute(const Operator& op, const AttributeSlot& slot, const Attribute& given,
                     DType dtype);

/// Gives one that was left out its default, and makes a float of an integer that stands for one.
void settle_attribute(const AttributeSlot& slot, Attribute& given);

}  // namespace oarlock
