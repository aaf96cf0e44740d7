// Running a launch's threads.
#include "machine.h"

#include <algorithm>
#include <array>
#include <boost/context/detail/fcontext.hpp>
#include <cstdlib>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device_memory.h"

namespace emulator {
namespace {

// The bare switch, since a launch that traps drops its fibres without unwinding them.
namespace context = boost::context::detail;

constexpr unsigned kMaxThreads = 1024;
// Not a power of two, or the stacks' tops would fight over the same cache lines.
constexpr size_t kStackBytes = (128 << 10) + 320;

enum class Stage { kReady, kAtWarp, kAtBarrier, kPolling, kDone };

struct Fibre {
  context::fcontext_t context;
  Stage stage;
  const char* instruction;
  std::vector<Copy> copies;
};

struct Warp {
  /// A lane may post for the next meeting while others still read the last.
  std::array<std::array<Post, kLanes>, 2> posts;
  int turn = 0;
};

struct Machine {
  Pages stacks{kMaxThreads * kStackBytes};
  Pages shared{kSharedBytes};
  std::array<Fibre, kMaxThreads> fibres;
  std::array<Warp, kMaxThreads / kLanes> warps;
  context::fcontext_t scheduler = nullptr;
  /// The lanes of the running warp that are still to have their turn.
  const unsigned* ready = nullptr;
  const unsigned* ready_end = nullptr;
  const std::function<void()>* kernel = nullptr;
  size_t shared_count = 0;
  int flags = 0;
  int last_flags = 0;
  bool is_backwards = false;
  /// Whether any thread has run, other than to find that it must still wait.
  bool has_moved = false;
  std::string fault;
};

Machine& machine = *new Machine;

/// Whoever is switched to stores where the other left off.
void switch_to(context::fcontext_t next, context::fcontext_t& own) {
  const context::transfer_t from = context::jump_fcontext(next, &own);
  *static_cast<context::fcontext_t*>(from.data) = from.fctx;
}

/// To the next lane that can run, or after the last to the scheduler. Going straight from lane to
/// lane lets the processor foresee the jumps, which is several times quicker.
void hand_over(context::fcontext_t& own) {
  if (machine.ready == machine.ready_end || !machine.fault.empty()) {
    return switch_to(machine.scheduler, own);
  }
  thread.x = *machine.ready++;
  switch_to(machine.fibres[thread.x].context, own);
}

void pause(Stage stage) {
  Fibre& fibre = machine.fibres[thread.x];
  fibre.stage = stage;
  machine.has_moved |= stage != Stage::kPolling;
  hand_over(fibre.context);
}

void start(context::transfer_t from) {
  *static_cast<context::fcontext_t*>(from.data) = from.fctx;
  (*machine.kernel)();
  pause(Stage::kDone);
}

/// A NaN in every float or else a large number, since a kernel may recover from a NaN.
int junk() {
  return (block.x + state.launches) % 2 == 0 ? 0xff : 0x4b;
}

unsigned in_order(unsigned place, unsigned count) {
  return machine.is_backwards ? count - 1 - place : place;
}

/// Whether the lanes were waiting for each other, and may now go on.
bool release_lanes(std::span<Fibre> lanes, Warp& warp) {
  const auto waiting = std::ranges::find(lanes, Stage::kAtWarp, &Fibre::stage);
  if (waiting == lanes.end() || std::ranges::count(lanes, Stage::kPolling, &Fibre::stage) > 0) {
    return false;
  }
  for (int lane = 0; Fibre & fibre : lanes) {
    Post& post = warp.posts[warp.turn][lane++];
    post.is_present = fibre.stage == Stage::kAtWarp;
    if (fibre.stage == Stage::kDone) {
      std::memset(post.bytes, 0xff, sizeof(post.bytes));
    } else if (!post.is_present || (fibre.instruction != waiting->instruction &&
                                    std::strcmp(fibre.instruction, waiting->instruction) != 0)) {
      machine.fault = std::string("only some of a warp reached ") + waiting->instruction;
    } else {
      fibre.stage = Stage::kReady;
    }
  }
  warp.turn ^= 1;
  ++state.meetings;
  return machine.fault.empty();
}

void run_warp(unsigned index) {
  const unsigned first = index * kLanes;
  std::array<unsigned, kLanes> ready;
  do {
    unsigned* end = ready.data();
    for (unsigned place = 0; place < kLanes; ++place) {
      *end = first + in_order(place, kLanes);
      if (machine.fibres[*end].stage == Stage::kReady) ++end;
    }
    machine.ready = ready.data();
    machine.ready_end = end;
    if (end != ready.data() && machine.fault.empty()) hand_over(machine.scheduler);
  } while (machine.fault.empty() &&
           release_lanes({&machine.fibres[first], kLanes}, machine.warps[index]));
}

void run_block() {
  std::memset(shared_bytes(), junk(), machine.shared_count);
  machine.flags = 0;
  const std::span fibres(machine.fibres.data(), threads.x);
  for (char* top = machine.stacks.begin(); Fibre & fibre : fibres) {
    top += kStackBytes;
    fibre.context = context::make_fcontext(top, kStackBytes, start);
    fibre.stage = Stage::kReady;
    fibre.copies.clear();
  }
  while (machine.fault.empty()) {
    machine.has_moved = false;
    for (unsigned place = 0; place < threads.x / kLanes; ++place) {
      run_warp(in_order(place, threads.x / kLanes));
    }
    if (std::ranges::count(fibres, Stage::kPolling, &Fibre::stage) > 0) {
      if (!machine.has_moved) machine.fault = "the block's threads wait for each other for ever";
      for (Fibre& fibre : fibres) {
        if (fibre.stage == Stage::kPolling) fibre.stage = Stage::kReady;
      }
      continue;
    }
    const auto done = std::ranges::count(fibres, Stage::kDone, &Fibre::stage);
    if (done == threads.x || !machine.fault.empty()) return;
    if (done > 0) machine.fault = "only some of a block reached a barrier";
    machine.last_flags = std::exchange(machine.flags, 0);
    for (Fibre& fibre : fibres) {
      fibre.stage = Stage::kReady;
    }
  }
}

}  // namespace

Status launch(unsigned block_count, unsigned thread_count, size_t shared, void* stream,
              const std::function<void()>& kernel) {
  if (block_count == 0 || block_count > kMaxBlocks || thread_count == 0 ||
      thread_count > kMaxThreads || thread_count % kLanes != 0 || shared > kSharedBytes) {
    return kInvalidLaunch;
  }
  const Access access;
  ++state.launches;
  state.stream = stream;
  state.meetings = 0;
  machine.kernel = &kernel;
  machine.shared_count = (shared + 15) / 16 * 16;
  machine.fault = state.fails_launches ? "the test asked for it" : "";
  blocks.x = block_count;
  threads.x = thread_count;
  const bool starts_backwards = state.launches % 3 == 1;
  for (unsigned place = 0; place < block_count && machine.fault.empty(); ++place) {
    machine.is_backwards = starts_backwards != (place % 2 == 1);
    block.x = starts_backwards ? block_count - 1 - place : place;
    run_block();
  }
  return machine.fault.empty() ? kSuccess : kLaunchFailed;
}

const char* describe(Status status) {
  if (status == kOutOfMemory) return "out of memory";
  if (status == kInvalidLaunch) return "invalid configuration argument";
  return status == kLaunchFailed ? machine.fault.c_str() : "invalid argument";
}

void* shared_bytes() {
  return machine.shared.end() - machine.shared_count;
}

int wait_for_block(bool flag) {
  machine.flags += flag ? 1 : 0;
  pause(Stage::kAtBarrier);
  return machine.last_flags;
}

void trap(const char* message) {
  machine.fault = message;
  pause(Stage::kDone);
  std::abort();
}

void copy_later(void* to, const void* from, int bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 != 0) {
    trap("misaligned address");
  }
  std::memset(to, junk(), 16);
  machine.fibres[thread.x].copies.push_back({to, from, bytes});
}

std::vector<Copy> take_copies() {
  return std::exchange(machine.fibres[thread.x].copies, {});
}

void land(const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    std::memset(copy.to, 0, 16);
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

void wait_until(const std::function<bool()>& is_over) {
  while (!is_over()) {
    pause(Stage::kPolling);
  }
  machine.has_moved = true;
}

Post* next_posts() {
  Warp& warp = machine.warps[thread.x / kLanes];
  return warp.posts[warp.turn].data();
}

void wait_for_warp(const char* instruction) {
  machine.fibres[thread.x].instruction = instruction;
  pause(Stage::kAtWarp);
}

}  // namespace emulator

extern "C" [[gnu::visibility("default")]] emulator::State* emulator_state() {
  return &emulator::state;
}

extern "C" [[gnu::visibility("default")]] void emulator_destroy_graphs() {
  for (const auto& let_go : std::exchange(emulator::graph_objects, {})) {
    let_go();
  }
}

/// Where a launch from this thread would go.
extern "C" [[gnu::visibility("default")]] int emulator_current_device() {
  return emulator::current_device;
}
