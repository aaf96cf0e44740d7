// What the two vendors' headers have in common, under the prefix that EMULATED gives.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "device_memory.h"
#include "machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are the vendors' names.
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

inline const emulator::Index& threadIdx = emulator::thread;
inline const emulator::Index& blockIdx = emulator::block;
inline const emulator::Index& blockDim = emulator::threads;
inline const emulator::Index& gridDim = emulator::blocks;

struct dim3 {
  explicit dim3(unsigned count) : x(count) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() {
  emulator::wait_for_block(false);
}
inline int __syncthreads_or(int flag) {
  return emulator::wait_for_block(flag != 0) > 0 ? 1 : 0;
}
inline int __popcll(unsigned long long bits) {
  return std::popcount(bits);
}
inline int __clzll(long long bits) {
  return std::countl_zero(static_cast<uint64_t>(bits));
}

template <class T>
T atomicAdd(T* place, std::type_identity_t<T> value) {
  static_assert(std::is_integral_v<T>, "a float's atomic sum depends on the order");
  return std::exchange(*place, *place + value);
}
template <class T>
T atomicMin(T* place, std::type_identity_t<T> value) {
  return std::exchange(*place, std::min(*place, value));
}
template <class T>
T atomicMax(T* place, std::type_identity_t<T> value) {
  return std::exchange(*place, std::max(*place, value));
}
template <class T>
T atomicOr(T* place, std::type_identity_t<T> value) {
  return std::exchange(*place, *place | value);
}
// NOLINTEND(bugprone-reserved-identifier)

struct EmulatedStream;

namespace emulator {

enum Attribute { kProcessorCount, kLaneCount, kBlockLimit, kSharedLimit, kHasPools };
enum CaptureMode { kGlobal, kRelaxed };

inline thread_local Status last_error = kSuccess;
inline thread_local CaptureMode capture_mode = kGlobal;

/// What streams, events and pools are. The only stream that is ever made is the side stream.
template <class Handle>
Handle only() {
  static char place;
  return reinterpret_cast<Handle>(&place);
}

inline bool is_callers(const void* stream) {
  return stream != only<EmulatedStream*>();
}

inline bool is_forbidden_by_capture() {
  return state.is_capturing && capture_mode != kRelaxed;
}

/// Those that were allocated within a capture.
inline auto& graph_memory = *new std::set<void*>;

inline uint32_t shuffle(uint32_t word, int from) {
  return meet_warp("a shuffle", word)[from & (kLanes - 1)].as<uint32_t>();
}

inline uint64_t ballot(bool flag) {
  const Post* posts = meet_warp("a ballot", flag);
  uint64_t bits = 0;
  for (int from = 0; from < kLanes; ++from) {
    if (posts[from].is_present && posts[from].as<bool>()) bits |= uint64_t{1} << from;
  }
  return bits;
}

inline int32_t dot4(int32_t a, int32_t b, int32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) {
    const int product = static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    sum = static_cast<int32_t>(static_cast<uint32_t>(sum) + product);
  }
  return sum;
}

/// The items of a matrix instruction's registers, with 16-bit floats as floats.
template <class T, class Registers>
auto widened(const Registers& registers) {
  const auto items = std::bit_cast<std::array<T, sizeof(Registers) / sizeof(T)>>(registers);
  std::array<std::conditional_t<std::is_integral_v<T>, T, float>, items.size()> wide;
  std::copy(items.begin(), items.end(), wide.begin());
  return wide;
}

/// AMD's matrix instruction adds in more bits than it keeps, and both vendors' integers wrap.
template <class T>
auto rounded_sum(double sum) {
  ++state.matrix_instructions;
  if constexpr (std::is_integral_v<T>) {
    return static_cast<int32_t>(static_cast<int64_t>(sum));
  } else {
    return static_cast<float>(sum);
  }
}

/// For an instruction that needs every lane.
template <class T>
const Post* meet_whole_warp(const char* instruction, const T& value) {
  const Post* posts = meet_warp(instruction, value);
  if (lane() == 0 && !std::all_of(posts, posts + kLanes, std::mem_fn(&Post::is_present))) {
    trap("a lane returned before a matrix instruction");
  }
  return posts;
}

}  // namespace emulator

using EMULATED(Error_t) = emulator::Status;
using EMULATED(Stream_t) = struct EmulatedStream*;
using EMULATED(Event_t) = struct EmulatedEvent*;
using EMULATED(MemPool_t) = struct EmulatedPool*;

struct EMULATED(MemPoolProps) {
  int allocType;
  struct {
    int type, id;
  } location;
};

struct EMULATED(FuncAttributes) {
  int maxThreadsPerBlock;
};

inline constexpr auto EMULATED(Success) = emulator::kSuccess;
inline constexpr auto EMULATED(MemcpyHostToDevice) = emulator::kHostToDevice;
inline constexpr auto EMULATED(MemcpyDeviceToHost) = emulator::kDeviceToHost;
inline constexpr auto EMULATED(MemcpyDeviceToDevice) = emulator::kDeviceToDevice;
inline constexpr auto EMULATED(StreamCaptureModeRelaxed) = emulator::kRelaxed;
inline constexpr int EMULATED(StreamCaptureStatusNone) = 0;
inline constexpr int EMULATED(StreamNonBlocking) = 1;
inline constexpr int EMULATED(EventDisableTiming) = 2;
inline constexpr int EMULATED(MemAllocationTypePinned) = 1;
inline constexpr int EMULATED(MemLocationTypeDevice) = 1;
inline constexpr int EMULATED(MemPoolAttrReleaseThreshold) = 4;

inline const char* EMULATED(GetErrorString)(emulator::Status status) {
  return emulator::describe(status);
}
inline emulator::Status EMULATED(GetLastError)() {
  if (std::exchange(emulator::state.has_old_error, false)) return emulator::kOutOfMemory;
  return std::exchange(emulator::last_error, emulator::kSuccess);
}
inline emulator::Status EMULATED(GetDeviceCount)(int* count) {
  *count = emulator::kDevices;
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(GetDevice)(int* device) {
  *device = emulator::current_device;
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(SetDevice)(int device) {
  emulator::current_device = device;
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(DeviceGetAttribute)(int* value, emulator::Attribute attribute,
                                                     int /*device*/) {
  const int values[] = {4, emulator::kLanes, emulator::kMaxBlocks, emulator::kSharedBytes,
                        emulator::state.lacks_pools ? 0 : 1};
  *value = values[attribute];
  return emulator::kSuccess;
}
/// It is only asked for the bound that shows which matrix instructions the code has.
inline emulator::Status EMULATED(FuncGetAttributes)(EMULATED(FuncAttributes) * attributes,
                                                    const void* /*kernel*/) {
#if defined(__gfx1030__)
  attributes->maxThreadsPerBlock = 64;
#else
  attributes->maxThreadsPerBlock = emulator::kHasWarpgroups ? 256 : 128;
#endif
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(ThreadExchangeStreamCaptureMode)(emulator::CaptureMode* mode) {
  std::swap(*mode, emulator::capture_mode);
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(StreamCreateWithFlags)(EmulatedStream** stream, int /*flags*/) {
  *stream = emulator::only<EmulatedStream*>();
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(StreamIsCapturing)(void* stream, int* status) {
  *status = emulator::state.is_capturing && emulator::is_callers(stream) ? 1 : 0;
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(StreamSynchronize)(void* stream) {
  if (emulator::is_callers(stream)) {
    ++emulator::state.synchronizations;
    return emulator::kSuccess;
  }
  return emulator::is_forbidden_by_capture() ? emulator::kInvalidValue : emulator::kSuccess;
}
inline emulator::Status EMULATED(EventCreateWithFlags)(EmulatedEvent** event, int /*flags*/) {
  *event = emulator::only<EmulatedEvent*>();
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(EventRecord)(void* /*event*/, void* /*stream*/) {
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(StreamWaitEvent)(void* /*stream*/, void* /*event*/,
                                                  int /*flags*/) {
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(EventQuery)(void* /*event*/) {
  const bool is_done = !emulator::state.is_busy && !emulator::is_forbidden_by_capture();
  return is_done ? emulator::kSuccess : emulator::kInvalidValue;
}
inline emulator::Status EMULATED(DeviceSynchronize)() {
  return EMULATED(StreamSynchronize)(nullptr);
}
inline emulator::Status EMULATED(MemPoolCreate)(EmulatedPool** pool, const void* /*kind*/) {
  *pool = emulator::only<EmulatedPool*>();
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(MemPoolSetAttribute)(void* /*pool*/, int /*name*/, void* /*to*/) {
  return emulator::kSuccess;
}
inline emulator::Status EMULATED(Malloc)(void** memory, size_t bytes) {
  return emulator::allocate(memory, bytes);
}
inline emulator::Status EMULATED(MallocFromPoolAsync)(void** memory, size_t bytes, void* /*pool*/,
                                                      void* stream) {
  if (emulator::state.lacks_pools) return emulator::kInvalidValue;
  const emulator::Status status = emulator::allocate(memory, bytes);
  if (emulator::state.is_capturing && emulator::is_callers(stream)) {
    emulator::graph_memory.insert(*memory);
  }
  return status;
}
inline emulator::Status EMULATED(Free)(void* memory) {
  if (emulator::is_forbidden_by_capture()) return emulator::kInvalidValue;
  return emulator::release(memory);
}
inline emulator::Status EMULATED(FreeAsync)(void* memory, void* stream) {
  const bool is_of_graph = emulator::graph_memory.erase(memory) > 0;
  if (emulator::state.is_capturing && emulator::is_callers(stream) && !is_of_graph) {
    return emulator::kInvalidValue;
  }
  return emulator::release(memory);
}
inline emulator::Status EMULATED(MemcpyAsync)(void* to, const void* from, size_t bytes,
                                              emulator::Direction direction, void* /*stream*/) {
  return emulator::copy(to, from, bytes, direction);
}
inline emulator::Status EMULATED(MemsetAsync)(void* to, int byte, size_t bytes, void* /*stream*/) {
  return emulator::fill(to, byte, bytes);
}
