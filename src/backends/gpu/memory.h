// The device's memory, and when it is safe to free. None of this waits for a caller's stream, or
// spoils a graph that is being captured.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/gpu/queue.h"

namespace oarlock::gpu {

/// For the queue's work.
void* allocate(const Queue& queue, int64_t bytes);
/// With the stream that it was allocated for. If a capture forbids that for now, it is done later.
void release(int device, void* memory, void* stream) noexcept;

/// Our own, which has no order with any other.
void* side_stream(int device);

/// Memory for any stream, once the side stream has been waited for. Dropping it waits for nothing,
/// so whoever queues work on it must hold it for that work.
std::shared_ptr<void> allocate_lasting(int device, int64_t bytes);

using Keeper = std::vector<std::shared_ptr<void>>;

/// Until what the queue has been given is done. If that went into a graph, until the graph and its
/// instances are destroyed.
void hold_for_queued_work(const Queue& queue, Keeper held) noexcept;

/// Frees what was held or put off, and can go by now. Every function above does this too.
void tidy() noexcept;

struct Tidying {
  ~Tidying() { tidy(); }
};

/// A capture forbids some calls in every thread, even on other streams. This thread may make them
/// while this lives.
class CaptureExemption {
 public:
  CaptureExemption() { swap_modes(); }
  CaptureExemption(const CaptureExemption&) = delete;
  CaptureExemption& operator=(const CaptureExemption&) = delete;
  ~CaptureExemption() { swap_modes(); }

 private:
  void swap_modes() { static_cast<void>(OARLOCK_GPU(ThreadExchangeStreamCaptureMode)(&mode_)); }

  std::decay_t<decltype(OARLOCK_GPU(StreamCaptureModeRelaxed))> mode_ =
      OARLOCK_GPU(StreamCaptureModeRelaxed);
};

}  // namespace oarlock::gpu
