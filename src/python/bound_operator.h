// What Python knows as an Operator.
#pragma once

#include "oarlock/registry.h"

namespace oarlock::python {

/// No registry is ever destroyed.
struct BoundOperator {
  const Registry* registry;
  const Operator* op;
};

}  // namespace oarlock::python
