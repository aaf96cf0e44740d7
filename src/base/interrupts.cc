#include "base/interrupts.h"

#include <utility>

namespace oarlock {
namespace {

thread_local Interrupts* current_interrupts = nullptr;

}  // namespace

Interrupts* Interrupts::current() {
  return current_interrupts;
}

bool Interrupts::must_stop() {
  if (stopped_.load(std::memory_order_relaxed)) return true;
  if (std::this_thread::get_id() != caller_) return false;
  const Clock::time_point now = Clock::now();
  if (last_asked_ == Clock::time_point{}) last_asked_ = now;
  if (now - last_asked_ < kAskEvery) return false;
  const bool stops = ask_host();
  stopped_.store(stops, std::memory_order_relaxed);
  last_asked_ = Clock::now();
  return stops;
}

ScopedInterrupts::ScopedInterrupts(Interrupts* interrupts)
    : outer_(std::exchange(current_interrupts, interrupts)) {}

ScopedInterrupts::~ScopedInterrupts() {
  current_interrupts = outer_;
}

}  // namespace oarlock
