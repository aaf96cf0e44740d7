#pragma once

#include "oarlock/runtime.h"

namespace oarlock {

/// Oarlock's own threads. Any number of callers may share them, and a forked child gets new ones.
Executor& thread_pool();

}  // namespace oarlock
