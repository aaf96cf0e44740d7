// Neighbouring elements, moved by one instruction where their address allows it.
#pragma once

#include <cstdint>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu::elementwise {

/// Those past the first `count` are zero.
template <class T, int kCount = Pack<T>::kCount>
OARLOCK_DEVICE auto load_pack(const T* from, int count, int64_t stride = 1) {
  using Whole = Pack<T, kCount * sizeof(T)>;
  Whole pack{};
  if (count == kCount && stride == 1 && is_aligned(from, sizeof(Whole))) {
    pack = *reinterpret_cast<const Whole*>(from);
  } else {
    OARLOCK_UNROLL
    for (int item = 0; item < kCount; ++item) {
      if (item < count) pack.items[item] = from[item * stride];
    }
  }
  return pack;
}

template <class T, int kBytes>
OARLOCK_DEVICE void store_pack(T* to, int count, const Pack<T, kBytes>& pack) {
  using Whole = Pack<T, kBytes>;
  if (count == Whole::kCount && is_aligned(to, kBytes)) {
    *reinterpret_cast<Whole*>(to) = pack;
    return;
  }
  OARLOCK_UNROLL
  for (int item = 0; item < Whole::kCount; ++item) {
    if (item < count) to[item] = pack.items[item];
  }
}

/// How many of a pack's elements there are, if it starts at `first`.
template <class T>
OARLOCK_DEVICE int pack_length(int64_t first, int64_t end) {
  return static_cast<int>(smaller<int64_t>(Pack<T>::kCount, end - first));
}

}  // namespace oarlock::gpu::elementwise
