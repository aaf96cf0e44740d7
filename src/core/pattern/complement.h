// The pairs that a formula lacks.
#pragma once

#include "core/pattern/formula.h"

namespace oarlock {

/// By De Morgan's laws, so that only rules are complemented. It has as many of those.
FormulaPtr complement_of(Extent shape, const FormulaPtr& formula);

}  // namespace oarlock
