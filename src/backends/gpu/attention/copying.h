// Copying rows or columns from global memory to a tile in shared memory, by four warps.
#pragma once

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

inline constexpr int kCopyingWarps = 4;

/// One thread's share of copying kLines vectors. Eight threads take 128 bytes of a line, so each
/// works out few addresses, and has several copies for each.
template <int kLines>
class TileCopier {
 public:
  /// The line whose index this thread looks up, if it is below kLines.
  OARLOCK_DEVICE static int own_line() {
    return lane_index() / kOfWarp * kAtOnce + warp_index() * kOfWarp + lane_index() % kOfWarp;
  }

  /// An index of -1 gives zeros.
  OARLOCK_DEVICE explicit TileCopier(int32_t own_index) : own_index_(own_index) {
    OARLOCK_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      indices_[step] = index_at(step);
    }
  }

  /// Unless `from` is_packed, the copy is made at once, by plain stores.
  template <class T, int kWidth, template <class, int, int> class Tile>
  OARLOCK_DEVICE void start(const Matrices<T>& from, const T* start,
                            Tile<T, kLines, kWidth>& to) const {
    if (kLines < kAtOnce && warp_index() * kOfWarp >= kLines) return;
    constexpr int kSlab = 8 * Pack<T>::kCount;
    const int first = thread_index() % 8 * Pack<T>::kCount;
    Pack<T>* places = &to.at(thread_index() / 8, thread_index() % 8);
    if (!from.is_packed) {
      OARLOCK_ROLLED
      for (int place = 0; place < kSteps * kWidth / kSlab; ++place) {
        const int32_t index = index_at(place % kSteps);
        const int value = place / kSteps * kSlab + first;
        places[to.offset(place % kSteps * kAtOnce, value - first)] =
            load_pack(start + index * from.row_stride + value * from.column_stride,
                      index < 0 ? 0 : from.width - value, from.column_stride);
      }
      return;
    }
    OARLOCK_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const T* line = from.packed_row(start + first, indices_[step]);
      OARLOCK_UNROLL
      for (int value = 0; value < kWidth; value += kSlab) {
        start_copy(places + to.offset(step * kAtOnce, value), line + value,
                   indices_[step] >= 0 && first + value < from.width);
      }
    }
  }

 private:
  static constexpr int kOfWarp = kWarp / 8;
  static constexpr int kAtOnce = kCopyingWarps * kOfWarp;
  static constexpr int kSteps = larger(kLines / kAtOnce, 1);

  [[nodiscard]] OARLOCK_DEVICE int32_t index_at(int step) const {
    return shuffle(own_index_, step * kOfWarp + lane_index() / 8);
  }

  int32_t own_index_;
  int32_t indices_[kSteps];
};

}  // namespace oarlock::gpu::attention
