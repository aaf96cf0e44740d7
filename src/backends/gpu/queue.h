// Queueing work on a device, from the host.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/numbers.h"
#include "backends/gpu/threads.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {

using extension::AnyView;
using extension::dispatch;
using extension::fail;

/// Throws MemoryError or DeviceError, with the runtime's own message.
void check(OARLOCK_GPU(Error_t) status, const char* doing);

/// For this thread. Gives the device that was current.
int make_current(int device);

inline int attribute_of(int device, std::decay_t<decltype(kWarpAttribute)> attribute) {
  int value = 0;
  check(OARLOCK_GPU(DeviceGetAttribute)(&value, attribute, device), "describe the device");
  return value;
}

struct Chip {
  int processors;
  int warp;
  int max_blocks;
  /// The most that a block may have.
  int shared_bytes;
  /// Whether the code that runs on it has them.
  bool has_matrix_unit;
  bool has_warpgroups;
};

struct Grid {
  int64_t blocks;
  /// A multiple of the warp's width.
  int threads;
  int shared_bytes = 0;
};

/// A thread for each item.
inline Grid threads_for(int64_t items) {
  constexpr int kThreads = 256;
  return {ceil_div(items, kThreads), kThreads};
}

template <class Work>
__global__ void for_each_item(int64_t count, Work work) {
  OARLOCK_ROLLED
  for (const int64_t item : items_of_thread(count)) {
    work(item);
  }
}

/// A stream, whose device is the thread's current one for as long as this lives.
class Queue {
 public:
  Queue(int device, void* stream);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] OARLOCK_GPU(Stream_t) stream() const { return stream_; }
  [[nodiscard]] int device_index() const { return device_; }
  [[nodiscard]] Chip chip() const;
  /// Whether the work goes into a graph, so that it cannot be waited for.
  [[nodiscard]] bool is_capturing() const;

  /// With no blocks, it does nothing.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Grid grid,
              const std::type_identity_t<Parameters>&... arguments) const {
    if (grid.blocks == 0) return;
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(grid.blocks, chip().max_blocks));
    check(start_kernel(kernel, blocks, grid.threads, grid.shared_bytes, stream_, arguments...),
          "launch a kernel");
  }

  /// Queues `work(item)` for every item below `count`, each on a thread. A lambda is written
  /// `[=] __device__`, in a function that is not private. It must not use `this`, or `if
  /// constexpr`.
  template <class Work>
  void for_each(int64_t count, const Work& work) const {
    launch(for_each_item<Work>, threads_for(count), count, work);
  }

  void fill(void* to, uint8_t byte, int64_t bytes) const;
  void copy(void* to, const void* from, int64_t bytes) const;

  // These wait for the stream.

  void synchronize() const;
  void download(void* to, const void* from, int64_t bytes) const;
  void upload(void* to, const void* from, int64_t bytes) const;

  template <class T>
  [[nodiscard]] T download(const T* from) const {
    T value;
    download(&value, from, sizeof(T));
    return value;
  }

 private:
  int device_;
  int previous_;
  OARLOCK_GPU(Stream_t) stream_;
};

}  // namespace oarlock::gpu
