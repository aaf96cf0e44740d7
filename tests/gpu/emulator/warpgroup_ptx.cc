#include "warpgroup_ptx.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "tensor_core.h"

namespace emulator {
namespace {

constexpr int kWarpRows = 16;
constexpr int kDepth = 16;
constexpr int kMostColumns = 128;

struct Barrier {
  int arrivals;
  int awaited;
  uint32_t parity;
  /// Those of this phase, and those of the last, which land once somebody has waited for it.
  std::vector<Copy> coming;
  std::vector<Copy> due;
};

using WarpProduct = std::array<Product, kLanes>;
using Group = std::vector<WarpProduct>;

struct WarpQueue {
  Group open;
  std::deque<Group> committed;
};

auto& barriers = *new std::map<const void*, Barrier>;
auto& queues = *new std::map<unsigned, WarpQueue>;

WarpQueue& own_queue() {
  return queues[thread.x / kLanes];
}

/// A descriptor's operand, whose lines have 128 bytes and are swizzled.
class SharedOperand {
 public:
  explicit SharedOperand(uint64_t descriptor)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)) {
    if (descriptor >> 46 != uint64_t{1} << 16) trap("a descriptor has another layout");
  }

  /// `index` is the product's row or column, and `depth` runs along its sums.
  [[nodiscard]] uint16_t at(int index, int depth, bool is_transposed) const {
    const int address =
        start_ + (is_transposed ? index / 64 * leading_ + index % 64 * 2 + line_start(depth)
                                : line_start(index) + depth * 2);
    return memory_[(address ^ (address >> 7 & 7) << 4) / 2];
  }

 private:
  static int field(uint64_t descriptor, int first_bit) {
    return static_cast<int>(descriptor >> first_bit & 0x3fff) * 16;
  }
  [[nodiscard]] int line_start(int line) const { return line / 8 * stride_ + line % 8 * 128; }

  const uint16_t* memory_ = static_cast<const uint16_t*>(shared_bytes());
  int start_;
  int leading_;
  int stride_;
};

/// Lane 4g + t holds rows g and g + 8, and of each 8 columns it holds 2t and 2t + 1.
int lane_of(int row, int column) {
  return row % 8 * 4 + column % 8 / 2;
}
int item_of(int row, int column) {
  return column / 8 * 4 + row / 8 * 2 + column % 2;
}

uint16_t left_at(const WarpProduct& lanes, int row, int depth) {
  if (lanes[0].left != 0) {
    const auto warp = static_cast<int>(thread.x / kLanes % 4);
    return SharedOperand(lanes[0].left).at(warp * kWarpRows + row, depth, false);
  }
  const auto& words = lanes[lane_of(row, depth)].words;
  return std::bit_cast<std::array<uint16_t, 8>>(words)[item_of(row, depth)];
}

/// One warp's rows of it.
void multiply(const WarpProduct& lanes) {
  const Product& first = lanes[0];
  const auto widen = [&](uint16_t bits) -> float {
    if (first.is_float16) return std::bit_cast<oarlock::Float16>(bits);
    return std::bit_cast<oarlock::BFloat16>(bits);
  };
  const SharedOperand operand(first.right);
  float right[kMostColumns][kDepth] = {};
  for (int depth = 0; depth < kDepth; ++depth) {
    for (int column = 0; column < first.columns; ++column) {
      right[column][depth] = widen(operand.at(column, depth, first.left == 0));
    }
  }
  for (int row = 0; row < kWarpRows; ++row) {
    float left[kDepth];
    for (int depth = 0; depth < kDepth; ++depth) {
      left[depth] = widen(left_at(lanes, row, depth));
    }
    for (int column = 0; column < first.columns; ++column) {
      float& sum = lanes[lane_of(row, column)].sums[item_of(row, column)];
      sum = kHopper.add_products(first.adds ? sum : 0, left, right[column], kDepth,
                                 least_normal_of(first.is_float16));
    }
  }
  ++state.matrix_instructions;
}

}  // namespace

void start_product(const Product& own) {
  const Post* posts = meet_warp("wgmma", own);
  if (own.left != posts[0].as<Product>().left || own.right != posts[0].as<Product>().right) {
    trap("the lanes' descriptors differ");
  }
  if (lane() != 0) return;
  std::transform(posts, posts + kLanes, own_queue().open.emplace_back().begin(),
                 std::mem_fn(&Post::as<Product>));
}

void finish_products(int groups_left) {
  meet_warp("wgmma.wait_group", 0);
  // Whichever lane goes on first does them all.
  for (auto& groups = own_queue().committed; std::ssize(groups) > groups_left; groups.pop_front()) {
    std::ranges::for_each(groups.front(), multiply);
  }
}

}  // namespace emulator

namespace oarlock::gpu::ptx {

using emulator::barriers;

uint32_t shared_address(const void* place) {
  return static_cast<const char*>(place) - static_cast<const char*>(emulator::shared_bytes());
}

void mbarrier_init(uint64_t* barrier, int count) {
  barriers[barrier] = {count, count, 0, {}, {}};
  // A launch that trapped may have left some.
  emulator::queues.clear();
}

void mbarrier_arrive(uint64_t* barrier) {
  emulator::Barrier& own = barriers.at(barrier);
  if (--own.awaited > 0) return;
  own.awaited = own.arrivals;
  own.parity ^= 1;
  own.due = std::exchange(own.coming, {});
}

void cp_async_mbarrier_arrive_noinc(uint64_t* barrier) {
  std::ranges::copy(emulator::take_copies(), std::back_inserter(barriers.at(barrier).coming));
  mbarrier_arrive(barrier);
}

void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  emulator::Barrier& own = barriers.at(barrier);
  emulator::wait_until([&] { return own.parity != parity; });
  emulator::land(std::exchange(own.due, {}));
}

void wgmma_commit_group() {
  emulator::meet_warp("wgmma.commit_group", 0);
  if (emulator::lane() != 0) return;
  emulator::own_queue().committed.push_back(std::exchange(emulator::own_queue().open, {}));
}

}  // namespace oarlock::gpu::ptx
