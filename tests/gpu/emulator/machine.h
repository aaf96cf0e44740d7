// A GPU on the CPU, for tests. It is as unkind as the hardware is allowed to be:
//
// - Each thread is a fibre that runs until it must wait, and each warp until a barrier. Blocks,
//   warps and lanes go forwards and backwards in turn. So a missing barrier gives a wrong answer.
// - New memory, global or shared, holds junk, and ends at a page that faults.
// - Only kernels and copies can touch the newest of the device's allocations.
// - A background copy lands, and a background product is worked out, only when it is waited for.
// - NVIDIA's tensor cores cut their sums off, as tensor_core.h has it.
// - A launch gets few blocks, so kernels must loop.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

namespace emulator {

struct Index {
  unsigned x = 0;
};

inline Index thread, block, threads, blocks;

enum Status { kSuccess, kInvalidValue, kOutOfMemory, kInvalidLaunch, kLaunchFailed };

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

#if defined(OARLOCK_WITH_HIP)
inline constexpr int kLanes = __AMDGCN_WAVEFRONT_SIZE;
inline constexpr int kSharedBytes = 64 << 10;
#else
inline constexpr int kLanes = 32;
inline constexpr int kSharedBytes = (kHasWarpgroups ? 227 : 163) << 10;
#endif
inline constexpr int kDevices = 2;
inline constexpr int kMaxBlocks = 37;

/// What tests may read and set, through emulator_state().
struct State {
  int64_t launches = 0;
  int64_t synchronizations = 0;
  int64_t uploads = 0;
  int64_t allocations = 0;
  int64_t live_allocations = 0;
  int64_t largest_allocation = 0;
  int64_t matrix_instructions = 0;
  // These two are of the last launch.
  int64_t meetings = 0;
  void* stream = nullptr;
  bool fails_launches = false;
  /// Whether the host's memory passes for the device's, as when a CPU's tensors pose as a GPU's.
  bool shares_memory = false;
  bool lacks_pools = false;
  bool is_capturing = false;
  /// Whether some other library has left an error unread.
  bool has_old_error = false;
  /// Whether events say that their work is still under way.
  bool is_busy = false;
};
inline State state;
/// What to call when the captured graphs are destroyed, by emulator_destroy_graphs().
inline auto& graph_objects = *new std::vector<std::function<void()>>;
inline thread_local int current_device = 0;

// For the host.

Status launch(unsigned block_count, unsigned thread_count, size_t shared, void* stream,
              const std::function<void()>& kernel);
const char* describe(Status status);

// For kernels.

void* shared_bytes();
/// Gives the number of threads whose flag is set.
int wait_for_block(bool flag);
/// Ends the launch, which then fails with this message.
[[noreturn]] void trap(const char* message);
/// The other threads run meanwhile. If none of them can, the launch fails.
void wait_until(const std::function<bool()>& is_over);

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

void copy_later(void* to, const void* from, int bytes);
/// Those that this thread has started.
std::vector<Copy> take_copies();
void land(const std::vector<Copy>& copies);

struct Post {
  alignas(8) unsigned char bytes[48];
  bool is_present;

  template <class T>
  [[nodiscard]] const T& as() const {
    return *reinterpret_cast<const T*>(bytes);
  }
};

/// The warp's posts for its next meeting.
Post* next_posts();
/// Returns once every lane has come. They must all name the same instruction.
void wait_for_warp(const char* instruction);

inline int lane() {
  return static_cast<int>(thread.x % kLanes);
}

/// Every lane's value.
template <class T>
const Post* meet_warp(const char* instruction, const T& value) {
  static_assert(sizeof(T) <= sizeof(Post::bytes));
  Post* posts = next_posts();
  std::memcpy(posts[lane()].bytes, &value, sizeof(T));
  wait_for_warp(instruction);
  return posts;
}

}  // namespace emulator
