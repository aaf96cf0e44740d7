// Running sums of counts.
#pragma once

#include <cstdint>

#include "backends/gpu/call.h"

namespace oarlock::gpu::elementwise {

/// The shared memory that scan_block takes, from its start: a count for each of up to 8 warps.
inline constexpr int kScanBytes = 8 * sizeof(int64_t);

template <class Count>
struct Scanned {
  Count before;
  Count total;
};

/// The sum of this lane's count and those of the lanes before it.
template <class Count>
OARLOCK_DEVICE Count scan_lanes(Count through) {
  OARLOCK_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Count lower = shuffle(through, larger(lane_index() - distance, 0));
    if (lane_index() >= distance) through += lower;
  }
  return through;
}

/// Sums the counts of a block's threads. It ends with a barrier.
template <class Count>
OARLOCK_DEVICE Scanned<Count> scan_block(Count own) {
  const Count through = scan_lanes(own);
  auto* of_warps = shared_memory<Count>();
  if (lane_index() == kWarp - 1) of_warps[warp_index()] = through;
  __syncthreads();
  Scanned<Count> sums{through - own, 0};
  OARLOCK_ROLLED
  for (int warp = 0; warp < thread_count() / kWarp; ++warp) {
    if (warp < warp_index()) sums.before += of_warps[warp];
    sums.total += of_warps[warp];
  }
  __syncthreads();
  return sums;
}

inline constexpr int kScanThreads = 256;
inline constexpr int kScannedPerThread = 16;
inline constexpr int kScanTile = kScanThreads * kScannedPerThread;

static __global__ void scan_tiles(int64_t* counts, int64_t size, int64_t* totals, int64_t tiles) {
  OARLOCK_ROLLED
  for (const int64_t tile : items_of_block(tiles)) {
    const int64_t first = (tile * kScanThreads + thread_index()) * kScannedPerThread;
    int64_t own[kScannedPerThread];
    int64_t sum = 0;
    OARLOCK_UNROLL
    for (int item = 0; item < kScannedPerThread; ++item) {
      own[item] = sum;
      sum += first + item < size ? counts[first + item] : 0;
    }
    const Scanned<int64_t> sums = scan_block(sum);
    OARLOCK_UNROLL
    for (int item = 0; item < kScannedPerThread; ++item) {
      if (first + item < size) counts[first + item] = sums.before + own[item];
    }
    if (thread_index() == 0) totals[tile] = sums.total;
  }
}

/// Replaces each count by the sum of those before it, and writes their total after the last.
inline void scan(const Call& call, int64_t* counts, int64_t size) {
  const int64_t tiles = std::max<int64_t>(ceil_div(size, kScanTile), 1);
  int64_t* totals = tiles == 1 ? counts + size : call.room<int64_t>(tiles + 1);
  call.launch(scan_tiles, {tiles, kScanThreads, kScanBytes}, counts, size, totals, tiles);
  if (tiles == 1) return;
  scan(call, totals, tiles);
  call.for_each(size + 1, [=] __device__(int64_t item) {
    counts[item] = item == size ? totals[tiles] : counts[item] + totals[item / kScanTile];
  });
}

/// The same, and waits for the total.
inline int64_t scan_for_total(const Call& call, int64_t* counts, int64_t size) {
  scan(call, counts, size);
  return call.download(counts + size);
}

}  // namespace oarlock::gpu::elementwise
