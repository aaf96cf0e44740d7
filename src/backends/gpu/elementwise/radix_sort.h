// A stable sort of indices, a byte at a time from the lowest.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/lines.h"
#include "backends/gpu/elementwise/scan.h"

namespace oarlock::gpu::elementwise {

/// Keys, and the entry that each came from.
struct Keyed {
  Indices keys;
  Indices entries{};
};

inline constexpr int kDigitBits = 8;
inline constexpr int kDigits = 1 << kDigitBits;
/// A warp takes this many keys, in turns of one for each lane.
inline constexpr int kSortTile = 1024;
inline constexpr int kSortThreads = 128;

struct SortPass {
  [[nodiscard]] OARLOCK_DEVICE int digit_of(int64_t key) const {
    return static_cast<int>(key >> shift) & (kDigits - 1);
  }
  [[nodiscard]] OARLOCK_DEVICE int64_t end_of(int64_t tile) const {
    return smaller((tile + 1) * kSortTile, count);
  }

  Keyed from;
  int64_t count;
  int64_t tiles;
  int shift;
  /// For each digit and then each tile: how many keys it has or, once scanned, where they go.
  int64_t* bins;
};

static __global__ void count_digits(SortPass pass) {
  const int first_bin = warp_index() * kDigits;
  int* counts = shared_memory<int>() + first_bin;
  OARLOCK_ROLLED
  for (const int64_t tile : items_of_warp(pass.tiles)) {
    for (int digit = lane_index(); digit < kDigits; digit += kWarp) {
      counts[digit] = 0;
    }
    sync_warp();
    for (int64_t at = tile * kSortTile + lane_index(); at < pass.end_of(tile); at += kWarp) {
      atomicAdd(&counts[pass.digit_of(pass.from.keys[at])], 1);
    }
    sync_warp();
    for (int digit = lane_index(); digit < kDigits; digit += kWarp) {
      pass.bins[digit * pass.tiles + tile] = counts[digit];
    }
  }
}

OARLOCK_DEVICE uint64_t lanes_with_digit(int digit, bool has_key) {
  uint64_t lanes = ballot(has_key);
  OARLOCK_UNROLL
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool is_set = (digit >> bit & 1) != 0;
    const uint64_t set = ballot(is_set);
    lanes &= is_set ? set : ~set;
  }
  return lanes;
}

static __global__ void move_by_digit(SortPass pass, Keyed to) {
  const int first_bin = warp_index() * kDigits;
  int64_t* next = shared_memory<int64_t>() + first_bin;
  OARLOCK_ROLLED
  for (const int64_t tile : items_of_warp(pass.tiles)) {
    for (int digit = lane_index(); digit < kDigits; digit += kWarp) {
      next[digit] = pass.bins[digit * pass.tiles + tile];
    }
    sync_warp();
    for (int64_t first = tile * kSortTile; first < pass.end_of(tile); first += kWarp) {
      const int64_t at = first + lane_index();
      const bool has_key = at < pass.count;
      const int64_t key = has_key ? pass.from.keys[at] : 0;
      const int64_t entry = has_key ? pass.from.entries[at] : 0;
      const int digit = pass.digit_of(key);
      const uint64_t peers = lanes_with_digit(digit, has_key);
      const int64_t place = next[digit] + __popcll(peers & ((uint64_t{1} << lane_index()) - 1));
      sync_warp();
      const bool is_last_peer = peers >> lane_index() == 1;
      if (is_last_peer) next[digit] = place + 1;
      sync_warp();
      if (!has_key) continue;
      to.keys.set(place, key);
      to.entries.set(place, entry);
    }
  }
}

/// The keys are from 0 to below `limit`. What is given stays as it is.
inline Keyed sorted_by_key(const Call& call, const Keyed& given, int64_t count, int64_t limit) {
  if (count <= 1 || limit <= 1) return given;
  const int64_t tiles = ceil_div(count, kSortTile);
  const int warps = kSortThreads / call.chip().warp;
  const Grid grid{ceil_div(tiles, warps), kSortThreads, warps * kDigits * int{sizeof(int64_t)}};
  SortPass pass{given, count, tiles, 0, call.room<int64_t>(kDigits * tiles + 1)};
  Keyed spare[2]{};
  for (int64_t rest = limit - 1; rest > 0; rest >>= kDigitBits, pass.shift += kDigitBits) {
    Keyed& to = spare[pass.shift / kDigitBits % 2];
    if (to.keys.data == nullptr) {
      to = {new_indices(call, count, limit > INT32_MAX),
            new_indices(call, count, count > INT32_MAX)};
    }
    call.launch(count_digits, grid, pass);
    scan(call, pass.bins, kDigits * tiles);
    call.launch(move_by_digit, grid, pass, to);
    pass.from = to;
  }
  return pass.from;
}

}  // namespace oarlock::gpu::elementwise
