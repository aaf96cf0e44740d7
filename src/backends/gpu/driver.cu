// Memory, copies and streams.
#include "backends/gpu/memory.h"
#include "backends/gpu/queue.h"
#include "backends/gpu/runtimes.h"
#include "backends/gpu/walk.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {
namespace {

template <class Word>
void copy_strided(const Queue& queue, const AnyView& from, const AnyView& to) {
  const int64_t words = from.dtype().bytes() / int64_t{sizeof(Word)};
  const int64_t count = from.size() * words;
  Walk<int64_t, 2> walk;
  walk.add({words, {1, 1}});
  for (int axis = from.rank() - 1; axis >= 0; --axis) {
    walk.add({from.shape(axis), {from.stride(axis) * words, to.stride(axis) * words}});
  }
  const auto* source = static_cast<const Word*>(from.handle());
  auto* target = static_cast<Word*>(to.handle());
  if (walk.rank == 1 && walk.axes[0].steps[0] == 1 && walk.axes[0].steps[1] == 1) {
    return queue.copy(target, source, count * int64_t{sizeof(Word)});
  }
  queue.for_each(count, [=] __device__(int64_t word) {
    int64_t places[2] = {};
    walk.advance(0, word, places);
    target[places[1]] = source[places[0]];
  });
}

struct Driver {
  static constexpr bool kHandlesAreAddresses = true;

  static int count() {
    refuse_second_runtime();
    static const int known = [] {
      int found = 0;
      check(OARLOCK_GPU(GetDeviceCount)(&found), "find a GPU");
      return found;
    }();
    return known;
  }

  static void* allocate(int index, int64_t bytes, void* stream) {
    return gpu::allocate(Queue(index, stream), bytes);
  }

  static void release(int index, void* handle, void* stream) {
    gpu::release(index, handle, stream);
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
    const int parts = from.dtype().kind == DType::Kind::kComplex ? 2 : 1;
    const auto bits = static_cast<uint8_t>(std::min(from.dtype().bits / parts, 64));
    dispatch<uint8_t, uint16_t, uint32_t, uint64_t>(
        {DType::Kind::kUInt, bits}, [&]<class Word>() { copy_strided<Word>(queue, from, to); });
  }
};

}  // namespace

void add_driver(extension::Library& library) {
  library.add_driver<Driver>(kDeviceName, kDeviceType);
}

}  // namespace oarlock::gpu
