// The union of a panel's rows, with the rows that have each place, for every planner.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cstdint>
#include <numeric>
#include <vector>

namespace oarlock::attention {

/// It sweeps over the ends of the rows' intervals, so one costs the same at any length. It keeps
/// its scratch from one panel to the next.
template <size_t kRows>
class RowSweep {
 public:
  using Rows = std::bitset<kRows>;

  /// A row's intervals and places must not overlap.
  void add_interval(uint64_t row, uint64_t first, uint64_t end) {
    events_.push_back(first << kPlaceShift | row);
    events_.push_back(end << kPlaceShift | row);
  }
  void add_place(uint64_t row, uint64_t place) {
    events_.push_back(place << kPlaceShift | kAlone | row);
  }

  /// Calls visit(first, end, rows) for rising intervals, and then forgets what was added. A long
  /// sort calls `poll` now and then.
  template <class Visit>
  void sweep(Visit visit, void (*poll)() = nullptr) {
    sort_events(poll);
    uint64_t first = 0;
    Rows current;
    const auto change_to = [&](uint64_t place, const Rows& rows) {
      if (rows == current) return;
      if (current.any()) visit(static_cast<int64_t>(first), static_cast<int64_t>(place), current);
      first = place;
      current = rows;
    };
    Rows open;
    for (auto event = events_.begin(); event != events_.end();) {
      const uint64_t place = *event >> kPlaceShift;
      Rows alone;
      for (; event != events_.end() && *event >> kPlaceShift == place; ++event) {
        ((*event & kAlone) != 0 ? alone : open)[*event % kAlone].flip();
      }
      change_to(place, open | alone);
      if (event == events_.end() || *event >> kPlaceShift > place + 1) change_to(place + 1, open);
    }
    events_.clear();
  }

 private:
  // An event is a place, then a flag, then a row's number. Without the flag the row starts or stops
  // at that place. With it, the row has that place alone.
  static constexpr uint64_t kAlone = std::bit_ceil(kRows);
  static constexpr int kPlaceShift = std::countr_zero(kAlone) + 1;

  static constexpr int kDigitBits = 8;
  static constexpr size_t kLeastEventsForRadix = 96;
  // A pass over so many takes a millisecond.
  static constexpr size_t kLeastEventsToPoll = 1 << 18;

  void sort_events(void (*poll)()) {
    if (events_.size() < kLeastEventsForRadix) return std::sort(events_.begin(), events_.end());
    uint64_t differing = 0;
    for (const uint64_t event : events_) {
      differing |= event ^ events_[0];
    }
    sorted_.resize(events_.size());
    for (int shift = kPlaceShift; differing >> shift != 0; shift += kDigitBits) {
      if (poll != nullptr && events_.size() >= kLeastEventsToPoll) poll();
      const auto digit = [shift](uint64_t event) { return (event >> shift) % (1U << kDigitBits); };
      std::array<size_t, 1U << kDigitBits> starts{};
      for (const uint64_t event : events_) {
        ++starts[digit(event)];
      }
      std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
      for (const uint64_t event : events_) {
        sorted_[starts[digit(event)]++] = event;
      }
      events_.swap(sorted_);
    }
  }

  std::vector<uint64_t> events_;
  std::vector<uint64_t> sorted_;
};

}  // namespace oarlock::attention
