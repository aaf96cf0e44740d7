// A block of threads picks a row's best ranks. It finds the lowest that is chosen, a digit at a
// time from the highest, and then lists the blocks in order.
#pragma once

#include "backends/gpu/attention/inputs.h"
#include "backends/gpu/elementwise/scan.h"
#include "backends/gpu/top_keys/ranks.h"

namespace oarlock::gpu::choosing {

inline constexpr int kMostPickingThreads = 1024;
inline constexpr int kDigitBits = 11;
inline constexpr int kDigits = 1 << kDigitBits;

struct PickingMemory {
  /// For scan_block.
  int64_t sums[kMostPickingThreads / 32];
  int32_t counts[kDigits];
  int32_t digit;
  int32_t above_digit;
};

struct Picking {
  attention::GivenRanges ranges;
  int64_t kv_heads;
  int32_t block_size;
  int64_t count;
  int32_t* indices;
};

template <class Word>
class Picker {
 public:
  /// The row's ranks start at a multiple of kPackBytes, and it is a whole number of Packs long.
  OARLOCK_DEVICE Picker(const Word* ranks, attention::Range blocks, int32_t count)
      : ranks_(ranks), blocks_(blocks), ties_(count) {}

  OARLOCK_DEVICE void find_threshold() {
    for (int known = 0; known < kBits && !is_settled_; known += kDigitBits) {
      const int shift = larger(kBits - known - kDigitBits, 0);
      count_digits(known, shift);
      choose_digit(shift);
    }
  }

  /// Gives how many it wrote. Each warp takes one stretch of the row.
  OARLOCK_DEVICE int32_t list(int32_t* indices) const {
    const int64_t each = ceil_div(packs(), thread_count()) * kWarp;
    const int64_t first = warp_index() * each + lane_index();
    const int64_t end = (warp_index() + 1) * each;
    Found own = 0;
    for_each_pack(first, end, kWarp, [&](const Words& words, int64_t) { own += found_in(words); });
    const elementwise::Scanned<Found> sums = elementwise::scan_block(own);
    Found before_turn = shuffle(sums.before, 0);
    for_each_pack(first, end, kWarp, [&](const Words& words, int64_t block) {
      const Found here = found_in(words);
      if (ballot(here != 0) == 0) return;
      const Found through = elementwise::scan_lanes(here);
      Found before = before_turn + through - here;
      before_turn += shuffle(through, kWarp - 1);
      OARLOCK_UNROLL
      for (int item = 0; item < Words::kCount; ++item) {
        const Found after = before + found_in(words.items[item]);
        if (chosen_of(after) > chosen_of(before)) {
          indices[chosen_of(before)] = static_cast<int32_t>(block + item);
        }
        before = after;
      }
    });
    return chosen_of(sums.total);
  }

 private:
  using Words = Pack<Word>;
  /// The ranks above the threshold, and in the high half those that tie with it.
  using Found = int64_t;
  static constexpr int kBits = 8 * sizeof(Word);

  [[nodiscard]] OARLOCK_DEVICE Found found_in(Word rank) const {
    if (rank != threshold_) return rank > threshold_ ? 1 : 0;
    return rank == 0 ? 0 : Found{1} << 32;
  }
  [[nodiscard]] OARLOCK_DEVICE Found found_in(const Words& words) const {
    Found found = 0;
    OARLOCK_UNROLL
    for (const Word rank : words.items) {
      found += found_in(rank);
    }
    return found;
  }
  [[nodiscard]] OARLOCK_DEVICE int32_t chosen_of(Found found) const {
    return static_cast<int32_t>(found) + smaller(static_cast<int32_t>(found >> 32), ties_);
  }

  [[nodiscard]] OARLOCK_DEVICE int64_t first_pack() const { return blocks_.first / Words::kCount; }
  [[nodiscard]] OARLOCK_DEVICE int64_t packs() const {
    return ceil_div<int64_t>(blocks_.end, Words::kCount) - first_pack();
  }

  /// A warp's lanes make the same number of visits. Ranks that are not the row's come as 0.
  template <class Visit>
  OARLOCK_DEVICE void for_each_pack(int64_t first, int64_t end, int step, Visit visit) const {
    constexpr int kAtOnce = 4;
    end = smaller(end, packs());
    for (int64_t pack = first; pack - lane_index() < end; pack += int64_t{kAtOnce} * step) {
      Words words[kAtOnce];
      OARLOCK_UNROLL
      for (int own = 0; own < kAtOnce; ++own) {
        const int64_t place = pack + int64_t{own} * step;
        words[own] = bits_as<Words>(
            load_or_zeros(ranks_ + (first_pack() + place) * Words::kCount, place < end));
      }
      OARLOCK_UNROLL
      for (int own = 0; own < kAtOnce; ++own) {
        visit(words[own], (first_pack() + pack + int64_t{own} * step) * Words::kCount);
      }
    }
  }

  /// Of the ranks whose first `known` bits are the threshold's.
  OARLOCK_DEVICE void count_digits(int known, int shift) const {
    int32_t* counts = shared_memory<PickingMemory>()->counts;
    for (const int digit : share_of_block(kDigits)) {
      counts[digit] = 0;
    }
    __syncthreads();
    const Word known_bits = ~(~Word{0} >> known);
    for_each_pack(thread_index(), packs(), thread_count(), [&](const Words& words, int64_t) {
      OARLOCK_UNROLL
      for (const Word rank : words.items) {
        if (rank != 0 && (rank & known_bits) == threshold_) {
          atomicAdd(counts + ((rank & ~known_bits) >> shift), 1);
        }
      }
    });
    __syncthreads();
  }

  OARLOCK_DEVICE void choose_digit(int shift) {
    PickingMemory& memory = *shared_memory<PickingMemory>();
    const int each = kDigits / thread_count();
    const int highest = kDigits - 1 - thread_index() * each;
    int32_t own = 0;
    for (int place = 0; place < each; ++place) {
      own += memory.counts[highest - place];
    }
    auto [above, total] = elementwise::scan_block(own);
    if (total <= ties_) {
      // All that are left are chosen, so their lower digits do not matter.
      is_settled_ = true;
      ties_ = total;
      return;
    }
    for (int place = 0; place < each && above < ties_; ++place) {
      const int32_t through = above + memory.counts[highest - place];
      if (through >= ties_) {
        memory.digit = highest - place;
        memory.above_digit = above;
      }
      above = through;
    }
    __syncthreads();
    threshold_ |= static_cast<Word>(memory.digit) << shift;
    ties_ -= memory.above_digit;
    is_settled_ = memory.counts[memory.digit] == ties_;
    __syncthreads();
  }

  const Word* ranks_;
  attention::Range blocks_;
  Word threshold_ = 0;
  /// How many are still to be chosen among those that have the threshold's digits so far.
  int32_t ties_;
  bool is_settled_ = false;
};

template <class Word>
__global__ void __launch_bounds__(kMostPickingThreads)
    pick_best(const Batch<Word> batch, const Picking in) {
  for (const int64_t row : items_of_block(batch.lists * batch.queries)) {
    const int64_t list = batch.first_list + row / batch.queries;
    const int64_t query = batch.first_query + row % batch.queries;
    const attention::Range keys = in.ranges.of(list / in.kv_heads, query);
    const attention::Range blocks{keys.first / in.block_size,
                                  static_cast<int32_t>(ceil_div<int64_t>(keys.end, in.block_size))};
    Picker<Word> picker(batch.row(0, row), blocks, at_most(INT32_MAX, in.count));
    picker.find_threshold();
    int32_t* indices = in.indices + (list * in.ranges.queries + query) * in.count;
    const int32_t found = picker.list(indices);
    for (const int64_t place : share_of_block(in.count - found)) {
      indices[found + place] = -1;
    }
  }
}

}  // namespace oarlock::gpu::choosing
