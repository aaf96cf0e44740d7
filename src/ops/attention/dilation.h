// Planning a dilated pattern, in which rows share keys with the rows one step away.
#pragma once

#include <cstdint>

namespace oarlock::attention {

/// Boyer and Moore's majority vote on the step, weighted by pairs.
struct StepVote {
  void add(int32_t step, int64_t pairs) {
    lead += step == leader ? pairs : -pairs;
    if (lead < 0) *this = {step, -lead};
  }

  int32_t leader = 1;
  int64_t lead = 0;
};

/// The queries or the keys, sorted by their remainder of `step`, which makes a dilated run an
/// interval of places. An unused place follows each remainder's, so that no interval spans two.
class Axis {
 public:
  Axis(int64_t length, int32_t step)
      : length_(length), step_(step), period_((length + step - 1) / step + 1) {}

  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] int32_t step() const { return static_cast<int32_t>(step_); }
  [[nodiscard]] int64_t places() const { return period_ * step_; }
  [[nodiscard]] int64_t place_of(uint32_t index) const {
    return step_ == 1 ? index : index % step_ * period_ + index / step_;
  }
  /// -1 for an unused place.
  [[nodiscard]] int32_t index_at(int64_t place) const {
    const int64_t index = step_ == 1 ? place : place % period_ * step_ + place / period_;
    return index < length_ ? static_cast<int32_t>(index) : -1;
  }

 private:
  int64_t length_;
  /// Indices are divided in 32 bits, which is quicker.
  uint32_t step_;
  int64_t period_;
};

}  // namespace oarlock::attention
