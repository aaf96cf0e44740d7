// Prints what cute.cc does, from what vendor.h loads on the emulator.
#include <array>
#include <cstdint>
#include <cstdio>

#include "backends/gpu/threads.h"

namespace {

using namespace oarlock::gpu;

// Each element holds its own place.
alignas(16) uint16_t tile[16][16];

int place_in(matrix::Operand operand, int item) {
  return bits_as<std::array<uint16_t, matrix::kItems>>(operand)[item];
}

void show_own_items() {
  const matrix::Operand left = matrix::load_left(tile, sizeof(tile[0]));
  const matrix::Operand right = matrix::load_right(tile, sizeof(tile[0]));
  const matrix::Operand transposed = matrix::load_right_transposed(tile, sizeof(tile[0]));
  for (int item = 0; item < matrix::kItems; ++item) {
    const auto show = [&](const char* name, int row, int column) {
      std::printf("%s %d %d: %d %d\n", name, lane_index(), item, row, column);
    };
    show("left", place_in(left, item) / 16, place_in(left, item) % 16);
    show("right", place_in(right, item) / 16, place_in(right, item) % 16);
    show("transposed", place_in(transposed, item) % 16, place_in(transposed, item) / 16);
    for (const char* name : {"sums", "warpgroup-sums", "warpgroup-left"}) {
      show(name, matrix::row_of(item), matrix::column_of(item));
    }
  }
}

}  // namespace

int main() {
  for (int place = 0; place < 256; ++place) {
    tile[place / 16][place % 16] = static_cast<uint16_t>(place);
  }
  return emulator::launch(1, kWarp, 0, nullptr, show_own_items);
}
