// Stopping a long call at its host's request, as Ctrl-C does in Python.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "base/scoped.h"

namespace oarlock {

/// It is no Error, as nothing went wrong.
class Interrupted : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "the call was interrupted"; }
};

/// What all the threads of one call know of its host's wish to stop it.
class Interrupts {
 public:
  static constexpr std::chrono::milliseconds kAskEvery{100};

  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;

  /// That of the call that this thread works on, or null if nothing can interrupt it.
  static Interrupts* current() { return Scoped<Interrupts>::current(); }

  /// On the thread that made the call, this asks the host whenever it is time to.
  bool must_stop() {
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

 protected:
  Interrupts() = default;
  ~Interrupts() = default;

 private:
  virtual bool ask_host() = 0;

  using Clock = std::chrono::steady_clock;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point last_asked_{};
  std::atomic<bool> stopped_{false};
};

using ScopedInterrupts = Scoped<Interrupts>;

}  // namespace oarlock
