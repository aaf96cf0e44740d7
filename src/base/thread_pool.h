#pragma once

#include <chrono>
#include <thread>

#include "oarlock/runtime.h"

namespace oarlock {

/// Oarlock's own threads. Any number of callers may share them, and a forked child gets new ones.
Executor& thread_pool();

/// Whether the condition came to hold in that time.
template <class Condition>
bool spin_until(Condition holds, std::chrono::microseconds time) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace oarlock
