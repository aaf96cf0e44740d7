// What every step of a call has at hand.
//
// The steps are headers of one source, since a GPU's compiler spends seconds on starting each.
#pragma once

#include <cstdint>

#include "backends/gpu/queue.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::elementwise {

using extension::Shape;

template <class Work>
__global__ void for_each_item(int64_t count, Work work) {
  OARLOCK_ROLLED
  for (const int64_t item : items_of_thread(count)) {
    work(item);
  }
}

template <class T>
struct Store {
  OARLOCK_DEVICE void operator()(int64_t /*item*/) const { *to = value; }

  T value;
  T* to;
};

/// The product of two counts of elements.
inline int64_t times(int64_t one, int64_t other) {
  if (other != 0 && one > INT64_MAX / other) {
    fail<MemoryError>("cannot allocate ", one, " times ", other, " elements");
  }
  return one * other;
}

struct Job {
  explicit Job(const Call& call) : call(call), queue(call), dtype(call.dtype()) {}

  /// Queues `work(item)` for every item below `count`, each on a thread.
  template <class Work>
  void for_each(int64_t count, const Work& work) const {
    queue.launch(for_each_item<Work>, threads_for(count), count, work);
  }

  [[nodiscard]] void* room(DType type, int64_t count) const {
    return scratch<uint8_t>(call, times(count, type.bytes()));
  }

  /// It travels as a kernel's argument, since a copy from the host would wait for the stream.
  template <class T>
  [[nodiscard]] T* on_device(const T& value) const {
    T* to = scratch<T>(call, 1);
    for_each(1, Store<T>{value, to});
    return to;
  }

  const Call& call;
  Queue queue;
  /// That of the arithmetic.
  DType dtype;
};

}  // namespace oarlock::gpu::elementwise
