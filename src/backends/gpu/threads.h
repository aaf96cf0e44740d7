// A thread's place in its launch, and what a warp or a block does together.
#pragma once

#include <cstdint>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu {

/// The widest warp of any chip, for layouts that the host knows too.
inline constexpr int kMaxWarp = 64;

/// The 64 bits that both vendors' atomics take.
using AtomicWord = unsigned long long;

OARLOCK_DEVICE int thread_index() {
  return static_cast<int>(threadIdx.x);
}
OARLOCK_DEVICE int thread_count() {
  return static_cast<int>(blockDim.x);
}
OARLOCK_DEVICE int lane_index() {
  return static_cast<int>(threadIdx.x % kWarp);
}
OARLOCK_DEVICE int warp_index() {
  return static_cast<int>(threadIdx.x / kWarp);
}

/// The numbers from `next` up to `limit`, in steps, for a range-based loop.
template <class Index>
struct Strided {
  [[nodiscard]] OARLOCK_DEVICE Strided begin() const { return *this; }
  [[nodiscard]] OARLOCK_DEVICE Index end() const { return limit; }
  OARLOCK_DEVICE Index operator*() const { return next; }
  OARLOCK_DEVICE void operator++() { next += step; }
  OARLOCK_DEVICE bool operator!=(Index last) const { return next < last; }

  Index next;
  Index limit;
  Index step;
};

// A launch may get fewer blocks than it asks for, so every kernel takes its work from one of these
// three. A block that goes round again needs a barrier before it reuses shared memory.

OARLOCK_DEVICE Strided<int64_t> items_of_block(int64_t count) {
  return {blockIdx.x, count, gridDim.x};
}
OARLOCK_DEVICE Strided<int64_t> items_of_warp(int64_t count) {
  const int64_t warps = blockDim.x / kWarp;
  return {blockIdx.x * warps + warp_index(), count, gridDim.x * warps};
}
OARLOCK_DEVICE Strided<int64_t> items_of_thread(int64_t count) {
  const int64_t threads = blockDim.x;
  return {blockIdx.x * threads + threadIdx.x, count, gridDim.x * threads};
}

/// This thread's share of what its block does.
template <class Index>
OARLOCK_DEVICE Strided<Index> share_of_block(Index count) {
  return {thread_index(), count, thread_count()};
}

/// The block's `threads` call keep(place, load(place)) for each place below `count`. Each has
/// kAtOnce loads under way before it keeps the first.
template <int kAtOnce, class Load, class Keep>
OARLOCK_DEVICE void load_together(int count, int threads, Load load, Keep keep) {
  OARLOCK_ROLLED
  for (int first = thread_index(); first < count; first += kAtOnce * threads) {
    decltype(load(0)) items[kAtOnce] = {};
    OARLOCK_UNROLL
    for (int own = 0; own < kAtOnce; ++own) {
      if (own * threads < count - first) items[own] = load(first + own * threads);
    }
    OARLOCK_UNROLL
    for (int own = 0; own < kAtOnce; ++own) {
      if (own * threads < count - first) keep(first + own * threads, items[own]);
    }
  }
}

template <class T, class Move>
OARLOCK_DEVICE T move_words(T value, Move move) {
  struct Words {
    uint32_t all[sizeof(T) / 4];
  };
  auto words = bits_as<Words>(value);
  OARLOCK_UNROLL
  for (uint32_t& word : words.all) {
    word = move(word);
  }
  return bits_as<T>(words);
}

/// The value that another lane of the warp has.
template <class T>
OARLOCK_DEVICE T shuffle(T value, int lane) {
  return move_words(value, [lane](uint32_t word) { return shuffle_word(word, lane); });
}

template <class T>
OARLOCK_DEVICE T shuffle_xor(T value, int lanes) {
  return move_words(value, [lanes](uint32_t word) { return shuffle_word_xor(word, lanes); });
}

/// Combines the lanes whose numbers differ only in the bits from `first` up to, and without, `end`.
/// Both are powers of two. If `combine` commutes, all those lanes get the same bits.
template <class T, class Combine>
OARLOCK_DEVICE T reduce_lanes(T value, int first, int end, Combine combine) {
  OARLOCK_UNROLL
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bit >= first && bit < end) value = combine(value, shuffle_xor(value, bit));
  }
  return value;
}

template <class T>
OARLOCK_DEVICE T sum_lanes(T value, int first = 1, int end = kWarp) {
  return reduce_lanes(value, first, end, [](T one, T other) { return one + other; });
}

/// It takes a T of shared memory for each warp, from the start.
template <class T, class Combine>
OARLOCK_DEVICE T reduce_block(T value, Combine combine) {
  value = reduce_lanes(value, 1, kWarp, combine);
  if (thread_count() == kWarp) return value;
  T* of_warps = shared_memory<T>();
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < thread_count() / kWarp; ++warp) {
    value = combine(value, of_warps[warp]);
  }
  __syncthreads();
  return value;
}

template <class T>
OARLOCK_DEVICE T largest_of_block(T value) {
  return reduce_block(value, [](T one, T other) { return larger(one, other); });
}

}  // namespace oarlock::gpu
