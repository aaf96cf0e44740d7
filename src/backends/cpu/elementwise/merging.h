// Merging two patterns into bits, and reading those bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/cpu/elementwise/micro_kernels.h"
#include "backends/cpu/simd_bits.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

using elementwise::kSlack;
using elementwise::MergedWord;
using elementwise::Presence;

/// A key is twice its cell's number, plus 1 for b's, moved to use all of int32. a's run upward
/// from their scratch, and b's downward, so that a vector of each is a bitonic sequence.
template <int kStep, class Index>
OARLOCK_INLINE void write_keys(const elementwise::KeySource& source, int32_t* __restrict keys) {
  const auto* __restrict columns = reinterpret_cast<const Index*>(source.columns.data);
  const int32_t* __restrict bases = source.bases;
  constexpr uint32_t kLowBits = kStep > 0 ? 0x8000'0000 : 0x8000'0001;
  const int64_t count = source.count;
  for (int64_t entry = 0; entry < count; ++entry) {
    const uint32_t cell =
        static_cast<uint32_t>(bases[entry]) + static_cast<uint32_t>(columns[entry]);
    keys[kStep * entry] = static_cast<int32_t>(2 * cell + kLowBits);
  }
  for (int64_t entry = count; entry < count + kSlack; ++entry) {
    keys[kStep * entry] = std::numeric_limits<int32_t>::max() - (kStep > 0 ? 1 : 0);
  }
}

template <int kStep>
OARLOCK_INLINE const int32_t* keys_of(const elementwise::KeySource& source) {
  int32_t* keys = source.scratch + (kStep > 0 ? 0 : source.count - 1);
  if (source.columns.dtype == kInt32) {
    write_keys<kStep, int32_t>(source, keys);
  } else {
    write_keys<kStep, int64_t>(source, keys);
  }
  return keys;
}

template <size_t kDistance>
struct LowThenHigh {
  static constexpr size_t from(size_t lane, size_t lanes) {
    return (lane & kDistance) == 0 ? lane : lanes + lane;
  }
};
struct OneLaneBack {
  static constexpr size_t from(size_t lane, size_t lanes) { return lanes + lane - 1; }
};

template <size_t kDistance = kLanes<int32_t> / 2>
OARLOCK_INLINE Ints sort_bitonic(Ints keys) {
  const Ints other = shuffle<Swap<kDistance>>(keys, keys);
  const Ints sorted =
      shuffle<LowThenHigh<kDistance>>(keys < other ? keys : other, keys < other ? other : keys);
  if constexpr (kDistance > 1) return sort_bitonic<kDistance / 2>(sorted);
  return sorted;
}

/// Each step takes the lowest vector's worth of the keys that are left, without a branch.
inline int merge_keys(const elementwise::KeySource& first, const elementwise::KeySource& second,
                      MergedWord* words, elementwise::Upcoming& later) {
  elementwise::Upcoming upcoming = later;
  constexpr int kStep = kLanes<int32_t>;
  const int32_t* a = keys_of<1>(first);
  const int32_t* b = keys_of<-1>(second) - (kStep - 1);
  first.scratch[-1] = 1;  // Odd, and so no key's twin.
  int count = 0;
  for (int left = first.count + second.count; left > 0; ++count) {
    MergedWord word{0, 0, std::min(left, 64)};
    Ints before = splat(std::numeric_limits<int32_t>::max());
    OARLOCK_UNROLL
    for (int place = 0; place < 64; place += kStep) {
      if (place % elementwise::Upcoming::kRound == 0) upcoming.ask();
      const Ints x = load(a);
      const Ints y = load(b);
      const int64_t taken = __builtin_popcount(bits_where_less(x, y));
      a += taken;
      b += taken - kStep;
      const Ints keys = sort_bitonic(x < y ? x : y);
      const Ints change = keys ^ shuffle<OneLaneBack>(before, keys);
      word.from_b |= uint64_t{bits_where_less(keys << 31, Ints{})} << place;
      word.twins |= uint64_t{bits_where_equal(change, splat(1))} << place;
      before = keys;
    }
    // An entry whose twin is still to come waits for the next word.
    const int waits = static_cast<int>(left > 64) & static_cast<int>(b[kStep - 1] - 1 == a[-1]);
    a -= waits;
    word.length -= waits;
    const uint64_t used = ~uint64_t{0} >> (64 - word.length);
    words[count] = {word.from_b & used, word.twins & word.from_b & used, word.length};
    left -= word.length;
  }
  later = upcoming;
  return count;
}

inline int count_twins(const MergedWord* words, int count) {
  int twins = 0;
  for (int index = 0; index < count; ++index) {
    twins += __builtin_popcountll(words[index].twins);
  }
  return twins;
}

/// Closes the gap where `bit` was.
OARLOCK_INLINE uint64_t without_bit(uint64_t bits, uint64_t bit) {
  return (bits & (bit - 1)) | (bits >> 1 & ~(bit - 1));
}

template <bool kForUnion>
int find_matches_for(const MergedWord* words, int count, const elementwise::Matches& matches) {
  int32_t* __restrict in_a = matches.in_a;
  int32_t* __restrict in_b = matches.in_b;
  int found = 0;
  int before_a = 0;
  int before_b = 0;
  for (int index = 0; index < count; ++index) {
    const MergedWord word = words[index];
    uint64_t has_a = ~word.from_b & ~uint64_t{0} >> (64 - word.length);
    uint64_t has_b = word.from_b;
    int gone = 0;
    for (uint64_t twins = word.twins; twins != 0; twins &= twins - 1, ++gone) {
      const uint64_t bit = twins & -twins;
      const int earlier = __builtin_popcountll(word.from_b & (bit - 1));
      in_a[found + gone] = before_a + __builtin_ctzll(twins) - earlier - 1;
      if constexpr (kForUnion) {
        has_a = without_bit(has_a, bit >> gone);
        has_b = without_bit(has_b, bit >> gone >> 1);
      } else {
        in_b[found + gone] = before_b + earlier;
      }
    }
    if constexpr (kForUnion) {
      matches.has_a[index] = {has_a, word.length - gone};
      matches.has_b[index] = {has_b, word.length - gone};
    }
    const int from_b = __builtin_popcountll(word.from_b);
    found += gone;
    before_a += word.length - from_b;
    before_b += from_b;
  }
  return found;
}

inline int find_matches(const MergedWord* words, int count, const elementwise::Matches& matches) {
  return matches.has_a != nullptr ? find_matches_for<true>(words, count, matches)
                                  : find_matches_for<false>(words, count, matches);
}

inline void count_below(const int32_t* places, int count, const int32_t* ends, int rows,
                        uint64_t* scratch, int32_t* below) {
  if (rows == 0) return;
  const int words = ends[rows - 1] / 64 + 1;
  uint64_t* bits = scratch;
  uint64_t* totals = scratch + words;
  std::fill_n(bits, words, 0);
  for (int index = 0; index < count && places[index] < ends[rows - 1]; ++index) {
    const auto place = static_cast<uint32_t>(places[index]);
    bits[place / 64] |= uint64_t{1} << place % 64;
  }
  uint64_t total = 0;
  for (int word = 0; word < words; ++word) {
    totals[word] = total;
    total += __builtin_popcountll(bits[word]);
  }
  for (int row = 0; row < rows; ++row) {
    const auto end = static_cast<uint32_t>(ends[row]);
    const uint64_t earlier = bits[end / 64] & ((uint64_t{1} << end % 64) - 1);
    below[row] = static_cast<int32_t>(totals[end / 64]) + __builtin_popcountll(earlier);
  }
}

OARLOCK_END_TARGET
