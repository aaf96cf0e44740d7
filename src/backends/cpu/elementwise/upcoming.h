// Hiding the wait for memory behind the steps that only compute.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/memory.h"
#include "core/numbers.h"

namespace oarlock::cpu::elementwise {

/// A few arrays that later steps will read or write. A loop asks for an even share of each in each
/// of its rounds. Asking reads nothing, so it may run past an array's end.
class Upcoming {
 public:
  /// How many elements of the loop's own work make a round.
  static constexpr int kRound = 16;

  explicit Upcoming(int work) : rounds_(work / kRound + 1) {}

  void add(const Strip& from, int64_t count) {
    if (from.step != 1) return;
    streams_[count_++] = {from.data, count * from.dtype.bytes() / rounds_ + 1};
  }

  [[gnu::always_inline]] void ask() {
#pragma GCC unroll 4
    for (Stream& stream : streams_) {
      prefetch_line<Cache::kSecond>(stream.next);
      stream.next += stream.step;
    }
  }

 private:
  static constexpr std::byte kNothing{};

  struct Stream {
    const std::byte* next = &kNothing;
    int64_t step = 0;
  };

  std::array<Stream, 4> streams_;
  int count_ = 0;
  int rounds_;
};

}  // namespace oarlock::cpu::elementwise
