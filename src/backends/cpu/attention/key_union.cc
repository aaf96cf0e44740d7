#include "backends/cpu/attention/key_union.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/parallel.h"
#include "ops/attention/dilation.h"

namespace oarlock::cpu {
namespace {

// An event is a place, then a flag, then a row's number. Without the flag the row starts or stops
// attending at that place. With it, the row attends to that place alone.
constexpr int kRowBits = 5;
constexpr uint64_t kAlone = 1U << kRowBits;
constexpr int kPlaceShift = kRowBits + 1;

constexpr int kDigitBits = 8;
constexpr size_t kLeastEventsForRadix = 96;
// A pass over so many takes a millisecond.
constexpr size_t kLeastEventsToPoll = 1 << 18;

}  // namespace

void KeyUnion::sort_events() {
  if (events_.size() < kLeastEventsForRadix) return std::sort(events_.begin(), events_.end());
  uint64_t differing = 0;
  for (const uint64_t event : events_) {
    differing |= event ^ events_[0];
  }
  sorted_.resize(events_.size());
  for (int shift = kPlaceShift; differing >> shift != 0; shift += kDigitBits) {
    if (events_.size() >= kLeastEventsToPoll) stop_if_interrupted();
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

std::span<const Span> KeyUnion::of(std::span<const std::span<const KeyRun>> rows, int64_t keys,
                                   int32_t dilation) {
  const attention::Axis places(keys, dilation);
  events_.clear();
  for (uint64_t row = 0; row < rows.size(); ++row) {
    for (const KeyRun run : rows[row]) {
      if (run.step == dilation && run.count > 2) {
        const uint64_t first = places.place_of(run.start);
        events_.push_back(first << kPlaceShift | row);
        events_.push_back((first + run.count) << kPlaceShift | row);
        continue;
      }
      for (int32_t i = 0; i < run.count; ++i) {
        const uint64_t place = places.place_of(run.start + i * run.step);
        events_.push_back(place << kPlaceShift | kAlone | row);
      }
    }
  }
  sort_events();

  spans_.clear();
  uint64_t end_of_last = 0;
  const auto add = [&](uint64_t first, uint64_t end, uint32_t attending) {
    if (attending == 0 || first == end) return;
    const auto count = static_cast<int32_t>(end - first);
    if (first == end_of_last && !spans_.empty() && spans_.back().rows == attending) {
      spans_.back().keys.count += count;
    } else {
      spans_.push_back(
          {{places.index_at(static_cast<int64_t>(first)), count, dilation}, attending});
    }
    end_of_last = end;
  };
  uint32_t open = 0;
  uint64_t done = 0;
  for (auto event = events_.begin(); event != events_.end();) {
    const uint64_t place = *event >> kPlaceShift;
    add(done, place, open);
    uint32_t alone = 0;
    for (; event != events_.end() && *event >> kPlaceShift == place; ++event) {
      const uint32_t bit = 1U << (*event % kAlone);
      ((*event & kAlone) != 0 ? alone : open) ^= bit;
    }
    done = place + 1;
    add(place, done, open | alone);
  }
  return spans_;
}

}  // namespace oarlock::cpu
