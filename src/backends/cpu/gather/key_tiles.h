// Where neighbouring rows have many keys in common, their products are dense ones.
#pragma once

#include <vector>

#include "backends/cpu/gather/passes.h"

namespace oarlock::cpu::gather {

/// Every instruction set's register tile divides this.
inline constexpr int64_t kKeysPerStrip = 48;

/// [B, H, L, D] -> [B, H, strips * D, kKeysPerStrip], with zeros past the last key.
Tensor keys_in_strips(const Passes& passes, const Elements& k);

/// A matrix with a stretch's rows, and a column for each key of the strips that those use.
class KeyTile {
 public:
  explicit KeyTile(const Passes& passes) : passes_(passes) {}

  /// Returns whether enough of it would be pairs. Each row's keys must rise.
  bool cover(const Stretch& stretch, int64_t keys);

  /// As TypedKernels::dots with a factor of 1, from one head's strips.
  void dots(const Rows& q, const Rows& strips, void* scores);
  /// As add_up, for dq, and scatter, for dk. Since 0 x NaN would leak through the tile, it gives
  /// up, with dk as it was, unless q and k are finite.
  bool derive(const void* dscores, const Rows& q, const Rows& k, const Rows& dq, const Rows& dk);

 private:
  /// Pairs whose keys are neighbours.
  struct Span {
    int64_t row;
    int64_t pair;
    int64_t key;
    int64_t count;
  };

  [[nodiscard]] std::byte* place_of(const Span& span) const;

  const Passes& passes_;
  std::vector<Span> spans_;
  /// Those in use, rising.
  std::vector<int64_t> strips_;
  /// For each of all the strips, its place among those, or else -1.
  std::vector<int32_t> places_;
  int64_t rows_ = 0;
  int64_t keys_ = 0;
  Rows cells_{};
  Scratch for_cells_;
};

}  // namespace oarlock::cpu::gather
