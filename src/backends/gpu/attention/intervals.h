// One head of a pattern as intervals, which is the form that planning works on.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace oarlock::gpu::attention {

/// As abi.h gives a pattern's keys.
struct Run {
  int32_t start;
  int32_t count;
  int32_t step;
};

/// The queries or the keys, sorted by their remainder of `step`, which makes a dilated run an
/// interval of places. An unused place follows each remainder's, so that no interval spans two.
class Axis {
 public:
  Axis(int64_t length, int32_t step)
      : length_(length), step_(step), period_((length + step - 1) / step + 1) {}

  [[nodiscard]] int32_t step() const { return step_; }
  [[nodiscard]] int64_t places() const { return period_ * step_; }
  [[nodiscard]] int64_t place_of(int64_t index) const {
    return step_ == 1 ? index : index % step_ * period_ + index / step_;
  }
  /// -1 for an unused place.
  [[nodiscard]] int32_t index_at(int64_t place) const {
    const int64_t index = step_ == 1 ? place : place % period_ * step_ + place / period_;
    return index < length_ ? static_cast<int32_t>(index) : -1;
  }

 private:
  int64_t length_;
  int32_t step_;
  int64_t period_;
};

struct Interval {
  int64_t first;
  int64_t end;
};

/// For each place among the rows, rising intervals of places among the columns, which never touch.
struct Intervals {
  [[nodiscard]] std::span<const Interval> of(int64_t place) const {
    return {all.data() + offsets[place], all.data() + offsets[place + 1]};
  }

  Axis rows;
  Axis columns;
  std::vector<int64_t> offsets;
  std::vector<Interval> all;
};

/// Queries are the rows. `offsets` has one more item than there are of those.
Intervals intervals_of(std::span<const int64_t> offsets, const Run* runs, int64_t keys);

/// It takes time by intervals, not by pairs.
Intervals transposed(const Intervals& given);

}  // namespace oarlock::gpu::attention
