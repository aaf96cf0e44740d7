#pragma once

#include "oarlock/operator.h"

namespace oarlock {

/// Makes registry() one that has this back end too, ahead of any other for its device. One thread
/// at a time.
void add_backend(Backend backend);

}  // namespace oarlock
