#include "backends/gpu/queue.h"

#include <map>
#include <mutex>

namespace oarlock::gpu {
namespace {

// HIP takes fewer than 2^32 threads in a launch.
constexpr int kMaxBlocks = 1 << 21;

// The host can read a kernel's bound, which so tells it for which chip the code was compiled.
constexpr int kPlainBound = 64;
constexpr int kBoundWithMatrixUnit = 128;
constexpr int kBoundWithWarpgroups = 256;
constexpr int kBound = kHasWarpgroups   ? kBoundWithWarpgroups
                       : kHasMatrixUnit ? kBoundWithMatrixUnit
                                        : kPlainBound;
__global__ void __launch_bounds__(kBound) show_bound() {}

int compiled_bound() {
  OARLOCK_GPU(FuncAttributes) attributes{};
  check(OARLOCK_GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(show_bound)),
        "find code for the device");
  return attributes.maxThreadsPerBlock;
}

/// It must be current.
Chip ask_about(int device) {
  const int bound = compiled_bound();
  return {attribute_of(device, kProcessorsAttribute),
          attribute_of(device, kWarpAttribute),
          std::min(attribute_of(device, kBlocksAttribute), kMaxBlocks),
          attribute_of(device, kSharedBytesAttribute),
          bound >= kBoundWithMatrixUnit,
          bound == kBoundWithWarpgroups};
}

}  // namespace

void check(OARLOCK_GPU(Error_t) status, const char* doing) {
  if (status == OARLOCK_GPU(Success)) return;
  // Or the next launch would report it again.
  static_cast<void>(OARLOCK_GPU(GetLastError)());
  const char* message = OARLOCK_GPU(GetErrorString)(status);
  if (status == kOutOfMemory) fail<MemoryError>("cannot ", doing, ": ", message);
  fail<DeviceError>("cannot ", doing, ": ", message);
}

int make_current(int device) {
  int previous = 0;
  check(OARLOCK_GPU(GetDevice)(&previous), "find the current device");
  if (previous != device) check(OARLOCK_GPU(SetDevice)(device), "choose the device");
  return previous;
}

Queue::Queue(int device, void* stream)
    : device_(device),
      previous_(make_current(device)),
      stream_(static_cast<OARLOCK_GPU(Stream_t)>(stream)) {}

Queue::~Queue() {
  if (previous_ != device_) static_cast<void>(OARLOCK_GPU(SetDevice)(previous_));
}

Chip Queue::chip() const {
  static std::mutex mutex;
  static auto& known = *new std::map<int, Chip>;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device_);
  return found != known.end() ? found->second
                              : known.emplace(device_, ask_about(device_)).first->second;
}

bool Queue::is_capturing() const {
  auto status = OARLOCK_GPU(StreamCaptureStatusNone);
  check(OARLOCK_GPU(StreamIsCapturing)(stream_, &status), "ask about the stream");
  return status != OARLOCK_GPU(StreamCaptureStatusNone);
}

void Queue::fill(void* to, uint8_t byte, int64_t bytes) const {
  if (bytes > 0) check(OARLOCK_GPU(MemsetAsync)(to, byte, bytes, stream_), "fill memory");
}

void Queue::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  check(OARLOCK_GPU(MemcpyAsync)(to, from, bytes, OARLOCK_GPU(MemcpyDeviceToDevice), stream_),
        "copy within the device");
}

void Queue::synchronize() const {
  check(OARLOCK_GPU(StreamSynchronize)(stream_), "finish the queued work");
}

void Queue::download(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  check(OARLOCK_GPU(MemcpyAsync)(to, from, bytes, OARLOCK_GPU(MemcpyDeviceToHost), stream_),
        "copy from the device");
  synchronize();
}

void Queue::upload(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  check(OARLOCK_GPU(MemcpyAsync)(to, from, bytes, OARLOCK_GPU(MemcpyHostToDevice), stream_),
        "copy to the device");
  synchronize();
}

}  // namespace oarlock::gpu
