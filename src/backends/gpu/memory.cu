#include "backends/gpu/memory.h"

#include <atomic>
#include <deque>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

namespace oarlock::gpu {
namespace {

using Event = OARLOCK_GPU(Event_t);
using Stream = OARLOCK_GPU(Stream_t);

struct Hold {
  Event done;
  Keeper held;
};

struct Allocation {
  int device;
  void* memory;
  void* stream;
};

// Clang 15, as hipcc, crashes on a std::map of these.
struct OfDevice {
  OARLOCK_GPU(MemPool_t) pool{};
  Stream side_stream{};
  /// It waits for the callers' streams, and is never waited for.
  Stream relay{};
  std::vector<Event> spare_events;
  /// Each stream's, in the order in which they end.
  std::unordered_map<Stream, std::deque<Hold>> holds;
};

struct Books {
  std::mutex mutex;
  std::unordered_map<int, OfDevice> devices;
  /// A graph owns these, so it is right to free them within a capture.
  std::set<void*> captured;
  std::vector<Allocation> put_off;
  /// The holds and the frees that wait.
  std::atomic<int64_t> waiting{0};

  /// The runtime's own thread takes this one, so nobody may call the runtime under it.
  std::mutex mutex_of_graphs;
  std::vector<Keeper> let_go_by_graphs;
};

// Never destroyed, since arrays may outlive the library's other objects.
Books& books = *new Books;

/// Virtual GPUs have none, and nor does Windows' TCC driver.
bool has_pools(int device) {
  return attribute_of(device, kPoolsAttribute) != 0;
}

/// Our own, since the default pool gives its memory back at every synchronisation.
OARLOCK_GPU(MemPool_t) pool_of(int device) {
  const std::lock_guard lock(books.mutex);
  auto& pool = books.devices[device].pool;
  if (pool != nullptr) return pool;
  OARLOCK_GPU(MemPoolProps) properties{};
  properties.allocType = OARLOCK_GPU(MemAllocationTypePinned);
  properties.location.type = OARLOCK_GPU(MemLocationTypeDevice);
  properties.location.id = device;
  check(OARLOCK_GPU(MemPoolCreate)(&pool, &properties), "make a memory pool");
  uint64_t kept_bytes = kPoolKeepsBytes;
  check(
      OARLOCK_GPU(MemPoolSetAttribute)(pool, OARLOCK_GPU(MemPoolAttrReleaseThreshold), &kept_bytes),
      "make a memory pool");
  return pool;
}

bool succeeds(OARLOCK_GPU(Error_t) status) {
  if (status == OARLOCK_GPU(Success)) return true;
  // Or the next launch would report it.
  static_cast<void>(OARLOCK_GPU(GetLastError)());
  return false;
}

/// For the null stream, asking fails while any stream that it would wait for is being captured.
bool is_outside_captures(Stream stream) {
  auto status = OARLOCK_GPU(StreamCaptureStatusNone);
  return succeeds(OARLOCK_GPU(StreamIsCapturing)(stream, &status)) &&
         status == OARLOCK_GPU(StreamCaptureStatusNone);
}

/// These fail only if the runtime is shutting down, or in a way that the next call reports.
template <class Work>
void quietly(Work work) noexcept {
  const CaptureExemption exemption;
  try {
    work();
  } catch (const std::exception&) {
    return;
  }
}

Stream made_if_missing(Stream& stream) {
  if (stream == nullptr) {
    check(OARLOCK_GPU(StreamCreateWithFlags)(&stream, OARLOCK_GPU(StreamNonBlocking)),
          "make a stream");
  }
  return stream;
}

void hold_for_graph(const Queue& queue, Keeper& held) {
  const auto let_go = [](void* own) {
    const std::unique_ptr<Keeper> owned(static_cast<Keeper*>(own));
    const std::lock_guard lock(books.mutex_of_graphs);
    books.let_go_by_graphs.push_back(std::move(*owned));
    ++books.waiting;
  };
  check(give_to_graph(queue.stream(), new Keeper(std::move(held)), let_go), "hold a plan");
}

void free_or_put_off(const Allocation& own) {
  const Queue queue(own.device, own.stream);
  const bool is_pooled = has_pools(own.device);
  {
    std::unique_lock lock(books.mutex);
    const bool is_of_graph = books.captured.erase(own.memory) > 0;
    if (!is_of_graph && own.stream != nullptr && queue.is_capturing()) {
      lock.unlock();
      // The graph may use it, and may outlast the stream.
      Keeper held{{own.memory, [own](void*) { release(own.device, own.memory, nullptr); }}};
      return hold_for_graph(queue, held);
    }
    // Without a pool, a free waits for every stream.
    if (!is_of_graph &&
        !(is_outside_captures(queue.stream()) && (is_pooled || is_outside_captures(nullptr)))) {
      books.put_off.push_back(own);
      ++books.waiting;
      return;
    }
  }
  if (is_pooled) return check(OARLOCK_GPU(FreeAsync)(own.memory, queue.stream()), "free");
  // CUDA says only that it may wait.
  queue.synchronize();
  check(OARLOCK_GPU(Free)(own.memory), "free");
}

/// The caller has the lock.
void take_finished(OfDevice& device, std::vector<Keeper>& finished) {
  for (auto& [stream, holds] : device.holds) {
    while (!holds.empty() && succeeds(OARLOCK_GPU(EventQuery)(holds.front().done))) {
      device.spare_events.push_back(holds.front().done);
      finished.push_back(std::move(holds.front().held));
      holds.pop_front();
    }
  }
}

void hold_for_stream(const Queue& queue, Keeper& held) {
  const std::lock_guard lock(books.mutex);
  OfDevice& device = books.devices[queue.device_index()];
  Event done{};
  if (device.spare_events.empty()) {
    check(OARLOCK_GPU(EventCreateWithFlags)(&done, OARLOCK_GPU(EventDisableTiming)), "hold a plan");
  } else {
    done = device.spare_events.back();
    device.spare_events.pop_back();
  }
  check(OARLOCK_GPU(EventRecord)(done, queue.stream()), "hold a plan");
  if constexpr (kEventsNeedTheirStream) {
    check(OARLOCK_GPU(StreamWaitEvent)(made_if_missing(device.relay), done, 0), "hold a plan");
    check(OARLOCK_GPU(EventRecord)(done, device.relay), "hold a plan");
  }
  device.holds[queue.stream()].push_back({done, std::move(held)});
  ++books.waiting;
}

}  // namespace

void tidy() noexcept {
  if (books.waiting == 0) return;
  quietly([] {
    // They are dropped outside the locks, since that frees their memory.
    std::vector<Keeper> finished;
    std::vector<Allocation> put_off;
    {
      const std::lock_guard lock(books.mutex_of_graphs);
      finished.swap(books.let_go_by_graphs);
    }
    {
      const std::lock_guard lock(books.mutex);
      put_off.swap(books.put_off);
      for (auto& [index, device] : books.devices) {
        take_finished(device, finished);
      }
    }
    books.waiting -= std::ssize(finished) + std::ssize(put_off);
    for (const Allocation& own : put_off) {
      quietly([&] { free_or_put_off(own); });
    }
  });
}

void* allocate(const Queue& queue, int64_t bytes) {
  tidy();
  const CaptureExemption exemption;
  const int device = queue.device_index();
  const bool is_pooled = has_pools(device);
  void* memory = nullptr;
  check(is_pooled
            ? OARLOCK_GPU(MallocFromPoolAsync)(&memory, bytes, pool_of(device), queue.stream())
            : OARLOCK_GPU(Malloc)(&memory, bytes),
        "allocate");
  // ROCm 5's pool reports success when it has run out.
  if (memory == nullptr) check(kOutOfMemory, "allocate");
  if (is_pooled && queue.is_capturing()) {
    const std::lock_guard lock(books.mutex);
    books.captured.insert(memory);
  }
  return memory;
}

void release(int device, void* memory, void* stream) noexcept {
  tidy();
  quietly([&] { free_or_put_off({device, memory, stream}); });
}

void* side_stream(int device) {
  const Queue current(device, nullptr);
  const std::lock_guard lock(books.mutex);
  return made_if_missing(books.devices[device].side_stream);
}

std::shared_ptr<void> allocate_lasting(int device, int64_t bytes) {
  if (bytes == 0) return {};
  void* stream = side_stream(device);
  return {allocate(Queue(device, stream), bytes), [device, stream](void* memory) {
            quietly([&] { free_or_put_off({device, memory, stream}); });
          }};
}

void hold_for_queued_work(const Queue& queue, Keeper held) noexcept {
  tidy();
  quietly(
      [&] { queue.is_capturing() ? hold_for_graph(queue, held) : hold_for_stream(queue, held); });
}

}  // namespace oarlock::gpu
