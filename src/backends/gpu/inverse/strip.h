// A block takes the steps of a strip, which is a few columns, on that strip alone.
#pragma once

#include "backends/gpu/inverse/step.h"

namespace oarlock::gpu::inversion {

inline constexpr int kStripWidth = 8;
inline constexpr int kMostStripThreads = 512;

template <class T>
using StripRow = Pack<T, kStripWidth>;

/// Each warp's best row, in shared memory. Steps use the two halves in turn, so one barrier serves.
template <class T>
struct Auction {
  static constexpr int kMostWarps = kMostStripThreads / 32;

  StripRow<T> entries[2][kMostWarps];
  int bids[2][kMostWarps];
  int rows[2][kMostWarps];
};

/// Its packs run down the columns, so that threads with neighbouring rows read neighbouring bytes.
template <class T>
struct Strip {
  static constexpr int kPacks = kStripWidth / Pack<T>::kCount;

  [[nodiscard]] OARLOCK_DEVICE StripRow<T> read(int row) const {
    StripRow<T> result;
    OARLOCK_UNROLL
    for (int place = 0; place < kPacks; ++place) {
      const Pack<T> pack = packs[place * stride + row];
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item) {
        result.items[place * Pack<T>::kCount + item] = by_parts(pack.items[item]);
      }
    }
    return result;
  }

  OARLOCK_DEVICE void write(int row, const StripRow<T>& from) const {
    OARLOCK_UNROLL
    for (int place = 0; place < kPacks; ++place) {
      Pack<T> pack;
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item) {
        pack.items[item] = by_parts(from.items[place * Pack<T>::kCount + item]);
      }
      packs[place * stride + row] = pack;
    }
  }

  Pack<T>* packs;
  int stride;
  int height;
  int first_step;
  /// Each row's step, and each step's row.
  int* steps;
  int* pivots;
};

/// The best of one thread's rows.
struct Candidate {
  template <class T>
  OARLOCK_DEVICE void consider(int other_row, T entry) {
    const int other_bid = bid_of(entry);
    if (other_bid > bid) *this = {other_bid, other_row};
  }

  int bid = kNoBid;
  int row = 0;
};

/// Returns the warp whose row won.
template <class T>
OARLOCK_DEVICE int hold_auction(const Strip<T>& strip, Candidate own, Auction<T>& auction,
                                int half) {
  if (highest_bidder(own.bid, kWarp) == lane_index()) {
    auction.bids[half][warp_index()] = own.bid;
    auction.rows[half][warp_index()] = own.row;
    if (own.bid != kNoBid) auction.entries[half][warp_index()] = strip.read(own.row);
  }
  __syncthreads();
  const int warps = thread_count() / kWarp;
  return highest_bidder(auction.bids[half][lane_index() & (warps - 1)], warps);
}

/// The block's size is a power of two. A thread touches only the rows of share_of_block(), and the
/// others need a barrier to see them.
template <class T>
OARLOCK_DEVICE void eliminate_strip(const Strip<T>& strip, int n, Auction<T>& auction,
                                    RealOf<T>& largest_pivot) {
  Candidate own;
  OARLOCK_ROLLED
  for (const int row : share_of_block(strip.height)) {
    if (strip.steps[row] == kUnused) own.consider(row, strip.packs[row].items[0]);
  }
  OARLOCK_ROLLED
  for (int step = strip.first_step; step < strip.first_step + kStripWidth; ++step) {
    const int half = step & 1;
    const int winner = hold_auction(strip, own, auction, half);
    const int chosen = auction.rows[half][winner];
    const StripRow<T> pivot_row = auction.entries[half][winner];
    const Pivot<T> pivot(pivot_row.items[0]);
    // Past n, the pivots are the padding's.
    if (step < n) pivot.note(largest_pivot);
    own = {};
    OARLOCK_ROLLED
    for (const int row : share_of_block(strip.height)) {
      const bool can_bid = strip.steps[row] == kUnused && row != chosen;
      StripRow<T> values = strip.read(row);
      take_step(values.items, row == chosen, pivot,
                [&](int column) { return pivot_row.items[column]; });
      strip.write(row, values);
      if (can_bid) own.consider(row, values.items[0]);
      if (row == chosen) {
        strip.steps[row] = step;
        strip.pivots[step] = row;
      }
    }
  }
}

}  // namespace oarlock::gpu::inversion
