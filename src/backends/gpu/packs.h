// Neighbouring elements, moved by one instruction where their address allows it.
#pragma once

#include <cstdint>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu {

/// The most that one instruction loads or stores.
inline constexpr int kPackBytes = 16;

/// Check the address before a cast to this: a view may start anywhere.
template <class T, int kSize = kPackBytes / sizeof(T)>
struct alignas(smaller<int>(kSize * sizeof(T), kPackBytes)) Pack {
  static constexpr int kCount = kSize;

  T items[kCount];
};

inline constexpr int kQuad = 4;

template <class T>
using Quad = Pack<T, kQuad>;

OARLOCK_ANYWHERE bool is_aligned(const void* address, int bytes = kPackBytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/// Those past the first `count` are zero.
template <class T, int kCount = Pack<T>::kCount>
OARLOCK_DEVICE Pack<T, kCount> load_pack(const T* from, int count, int64_t stride = 1) {
  using Whole = Pack<T, kCount>;
  Whole pack{};
  if (count >= kCount && stride == 1 && is_aligned(from, alignof(Whole))) {
    pack = *reinterpret_cast<const Whole*>(from);
  } else {
    OARLOCK_UNROLL
    for (int item = 0; item < kCount; ++item) {
      if (item < count) pack.items[item] = from[item * stride];
    }
  }
  return pack;
}

/// Those past the first `count` are left out.
template <class T, int kCount>
OARLOCK_DEVICE void store_pack(T* to, int count, const Pack<T, kCount>& pack) {
  using Whole = Pack<T, kCount>;
  if (count >= kCount && is_aligned(to, alignof(Whole))) {
    *reinterpret_cast<Whole*>(to) = pack;
    return;
  }
  OARLOCK_UNROLL
  for (int item = 0; item < kCount; ++item) {
    if (item < count) to[item] = pack.items[item];
  }
}

template <class Wide, class T, int kCount>
OARLOCK_DEVICE Pack<Wide, kCount> widened(Pack<T, kCount> pack) {
  Pack<Wide, kCount> wide;
  OARLOCK_UNROLL
  for (int item = 0; item < kCount; ++item) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8_t is a number here.
    wide.items[item] = static_cast<Wide>(widen(pack.items[item]));
  }
  return wide;
}

template <class T, int kCount>
OARLOCK_DEVICE Pack<T, kCount> narrowed(const SumOf<T> (&sums)[kCount]) {
  Pack<T, kCount> pack;
  OARLOCK_UNROLL
  for (int item = 0; item < kCount; ++item) {
    pack.items[item] = narrow<T>(sums[item]);
  }
  return pack;
}

}  // namespace oarlock::gpu
