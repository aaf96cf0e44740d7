// Memory, copies and streams.
#include <map>
#include <mutex>

#include "backends/gpu/queue.h"
#include "backends/gpu/threads.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {
namespace {

// One more than a tensor's, for the words of an element.
constexpr int kMaxAxes = 17;

/// A copy's axes, innermost first, with strides in words.
struct Walk {
  void add(int64_t size, int64_t from_stride, int64_t to_stride) {
    if (size == 1) return;
    const int last = axes - 1;
    if (axes > 0 && from_stride == from[last] * sizes[last] &&
        to_stride == to[last] * sizes[last]) {
      sizes[last] *= size;
      return;
    }
    sizes[axes] = size;
    from[axes] = from_stride;
    to[axes++] = to_stride;
  }

  int axes = 0;
  int64_t sizes[kMaxAxes];
  int64_t from[kMaxAxes];
  int64_t to[kMaxAxes];
};

template <class Word>
__global__ void copy_words(const Word* from, Word* to, int64_t count, Walk walk) {
  for (int64_t rest : items_of_thread(count)) {
    int64_t source = 0;
    int64_t target = 0;
    for (int axis = 0; axis < walk.axes; ++axis) {
      const int64_t outer = axis + 1 == walk.axes ? 0 : rest / walk.sizes[axis];
      const int64_t index = rest - outer * walk.sizes[axis];
      source += index * walk.from[axis];
      target += index * walk.to[axis];
      rest = outer;
    }
    to[target] = from[source];
  }
}

template <class Word>
void copy_strided(const Queue& queue, const AnyView& from, const AnyView& to) {
  const int64_t words = from.dtype().bytes() / int64_t{sizeof(Word)};
  const int64_t count = from.size() * words;
  Walk walk{};
  walk.add(words, 1, 1);
  for (int axis = from.rank() - 1; axis >= 0; --axis) {
    walk.add(from.shape(axis), from.stride(axis) * words, to.stride(axis) * words);
  }
  if (walk.axes == 1 && walk.from[0] == 1 && walk.to[0] == 1) {
    return queue.copy(to.handle(), from.handle(), count * int64_t{sizeof(Word)});
  }
  queue.launch(copy_words<Word>, threads_for(count), static_cast<const Word*>(from.handle()),
               static_cast<Word*>(to.handle()), count, walk);
}

/// Virtual GPUs have none, and nor does Windows' TCC driver.
bool has_pools(int device) {
  int value = 0;
  check(OARLOCK_GPU(DeviceGetAttribute)(&value, kPoolsAttribute, device), "describe the device");
  return value != 0;
}

/// Our own, since the default pool gives its memory back at every synchronisation.
OARLOCK_GPU(MemPool_t) pool_of(int device) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, OARLOCK_GPU(MemPool_t)>;
  const std::lock_guard lock(mutex);
  if (const auto found = pools.find(device); found != pools.end()) return found->second;
  OARLOCK_GPU(MemPoolProps) properties{};
  properties.allocType = OARLOCK_GPU(MemAllocationTypePinned);
  properties.location.type = OARLOCK_GPU(MemLocationTypeDevice);
  properties.location.id = device;
  OARLOCK_GPU(MemPool_t) pool{};
  check(OARLOCK_GPU(MemPoolCreate)(&pool, &properties), "make a memory pool");
  uint64_t kept_bytes = kPoolKeepsBytes;
  check(
      OARLOCK_GPU(MemPoolSetAttribute)(pool, OARLOCK_GPU(MemPoolAttrReleaseThreshold), &kept_bytes),
      "make a memory pool");
  return pools[device] = pool;
}

struct Driver {
  static constexpr bool kHandlesAreAddresses = true;

  static int count() {
    static const int known = [] {
      int found = 0;
      check(OARLOCK_GPU(GetDeviceCount)(&found), "find a GPU");
      return found;
    }();
    return known;
  }

  static void* allocate(int index, int64_t bytes, void* stream) {
    const Queue queue(index, stream);
    void* memory = nullptr;
    check(has_pools(index)
              ? OARLOCK_GPU(MallocFromPoolAsync)(&memory, bytes, pool_of(index), queue.stream())
              : OARLOCK_GPU(Malloc)(&memory, bytes),
          "allocate");
    // ROCm 5's pool reports success when it has run out.
    if (memory == nullptr && bytes > 0) check(kOutOfMemory, "allocate");
    return memory;
  }

  static void release(int index, void* handle, void* stream) {
    release_on(index, stream, [index, handle](const Queue& queue) {
      return has_pools(index) ? OARLOCK_GPU(FreeAsync)(handle, queue.stream())
                              : OARLOCK_GPU(Free)(handle);
    });
  }

  static int make_current(int index) { return gpu::make_current(index); }

  static void* default_stream(int /*index*/) { return nullptr; }

  static void synchronize(int index, void* stream) { Queue(index, stream).synchronize(); }

  static void copy(const AnyView& from, const AnyView& to, void* stream) {
    const int64_t bytes = from.size() * from.dtype().bytes();
    if (from.device().type == OARLOCK_CPU) {
      return Queue(to.device().index, stream).upload(to.handle(), from.handle(), bytes);
    }
    const Queue queue(from.device().index, stream);
    if (to.device().type == OARLOCK_CPU) return queue.download(to.handle(), from.handle(), bytes);
    // A complex number is aligned only as its parts are.
    switch (from.dtype().bytes() / (from.dtype().kind == DType::Kind::kComplex ? 2 : 1)) {
      case 1:
        return copy_strided<uint8_t>(queue, from, to);
      case 2:
        return copy_strided<uint16_t>(queue, from, to);
      case 4:
        return copy_strided<uint32_t>(queue, from, to);
      default:
        return copy_strided<uint64_t>(queue, from, to);
    }
  }
};

}  // namespace

void add_driver(extension::Library& library) {
  library.add_driver<Driver>(kDeviceName, kDeviceType);
}

}  // namespace oarlock::gpu
