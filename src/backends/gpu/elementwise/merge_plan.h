// Working out how two patterns of one shape merge, from their indices alone.
//
// A merge is a path of steps. Each takes an entry of a, one of b, or one of both, or ends a line.
// An entry and a line weigh 1 each, and the path is cut into tiles of equal weight, so neither a
// huge line nor many empty ones hold anything up. A block plans a tile, and a thread a leg of it.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/lines.h"
#include "backends/gpu/elementwise/scan.h"

namespace oarlock::gpu::elementwise {

/// A leg's steps fit a word's bits. It is odd so that lanes start in different banks.
inline constexpr int kLegWeight = 31;
inline constexpr int kLegsPerTile = 128;
inline constexpr int kTileWeight = kLegWeight * kLegsPerTile;

/// A place on the path: the lines that have ended, and the entries that have been taken.
template <class Size>
struct Cut {
  [[nodiscard]] OARLOCK_DEVICE Size weight() const { return line + a + b; }

  Size line;
  Size a;
  Size b;
};

/// A bit for each step, and counts from the start of its tile.
struct alignas(16) Leg {
  uint32_t takes_a;
  uint32_t takes_b;
  uint16_t a_before;
  uint16_t b_before;
  uint16_t results_before;
  uint8_t steps;
  /// 1 if its first entry of b went to the leg before, along with a twin.
  uint8_t extra_weight;
};

OARLOCK_DEVICE int count_bits(uint32_t bits) {
  return static_cast<int>(__popcll(bits));
}

/// The cut of this weight, or of one more if that would part two entries of one cell.
/// `start_of(line)` is the cut where a line starts, and `last` is the last line to consider.
template <class Size, class Index, class StartOf>
OARLOCK_DEVICE Cut<Size> find_cut(Size weight, Size last, const StartOf& start_of, const Index* a,
                                  const Index* b) {
  const Size line =
      first_to_fail<Size>(0, last, [&](Size own) { return start_of(own + 1).weight() <= weight; });
  const Cut<Size> start = start_of(line);
  if (start.weight() == weight) return start;
  const Cut<Size> end = start_of(line + 1);
  const Size taken = weight - line;
  const Size in_a = first_to_fail(larger(start.a, taken - end.b), smaller(end.a, taken - start.b),
                                  [&](Size own) { return a[own] <= b[taken - 1 - own]; });
  const Size in_b = taken - in_a;
  const bool parts_twins = in_a > start.a && in_b < end.b && a[in_a - 1] == b[in_b];
  return {line, in_a, parts_twins ? in_b + 1 : in_b};
}

/// A tile's indices and the starts of its lines, in shared memory. Each takes an Index or less.
template <class Index>
class MergeTile {
 public:
  /// With one more for twins at the end, and two for the lines that its cuts pass through.
  static constexpr int kBytes = kScanBytes + (kTileWeight + 3) * sizeof(Index);

  OARLOCK_DEVICE MergeTile(const Lines& a, const Lines& b, const Cut<int64_t>& from,
                           const Cut<int64_t>& to)
      : size_{static_cast<int>(to.line - from.line), static_cast<int>(to.a - from.a),
              static_cast<int>(to.b - from.b)},
        a_(shared_memory<Index>() + kScanBytes / sizeof(Index)),
        b_(a_ + size_.a),
        starts_(reinterpret_cast<Start*>(b_ + size_.b)) {
    stage(a.indices.as<Index>() + from.a, size_.a, [&](int at, Index index) { a_[at] = index; });
    stage(b.indices.as<Index>() + from.b, size_.b, [&](int at, Index index) { b_[at] = index; });
    stage(a.offsets.as<Index>() + from.line + 1, size_.line,
          [&](int at, Index end) { starts_[at + 1].a = static_cast<uint16_t>(end - from.a); });
    stage(b.offsets.as<Index>() + from.line + 1, size_.line,
          [&](int at, Index end) { starts_[at + 1].b = static_cast<uint16_t>(end - from.b); });
    if (thread_index() == 0) {
      starts_[0] = {0, 0};
      starts_[size_.line + 1] = {static_cast<uint16_t>(size_.a), static_cast<uint16_t>(size_.b)};
    }
    __syncthreads();
  }

  /// All of a leg but the results before it.
  [[nodiscard]] OARLOCK_DEVICE Leg walk(int number) const {
    const auto start_of = [&](int line) {
      const Start start = starts_[line];
      return Cut<int>{line, start.a, start.b};
    };
    const int goal = smaller((number + 1) * kLegWeight, size_.weight());
    const int weight = smaller(number * kLegWeight, goal);
    Cut<int> at = find_cut(weight, size_.line, start_of, a_, b_);
    Leg leg{};
    leg.a_before = static_cast<uint16_t>(at.a);
    leg.b_before = static_cast<uint16_t>(at.b);
    leg.extra_weight = static_cast<uint8_t>(at.weight() - weight);
    uint32_t step = 1;
    // Without branches, since no two lanes would agree on them.
    for (; at.weight() < goal; step <<= 1) {
      const Cut<int> end = start_of(at.line + 1);
      const Index x = at.a < end.a ? a_[at.a] : kNoIndex;
      const Index y = at.b < end.b ? b_[at.b] : kNoIndex;
      const Index least = smaller(smaller(x, y), kNoIndex - 1);
      leg.takes_a |= x == least ? step : 0;
      leg.takes_b |= y == least ? step : 0;
      at.a += x == least ? 1 : 0;
      at.b += y == least ? 1 : 0;
      at.line += smaller(x, y) == kNoIndex ? 1 : 0;
    }
    leg.steps = static_cast<uint8_t>(count_bits(step - 1));
    return leg;
  }

 private:
  /// Above every index, since a line's length fits their type.
  static constexpr Index kNoIndex = sizeof(Index) == sizeof(int32_t) ? INT32_MAX : INT64_MAX;

  struct alignas(4) Start {
    uint16_t a;
    uint16_t b;
  };

  template <class Keep>
  static OARLOCK_DEVICE void stage(const Index* from, int count, const Keep& keep) {
    const auto load = [from](int place) { return from[place]; };
    load_together<8>(count, kLegsPerTile, load, keep);
  }

  Cut<int> size_;
  Index* a_;
  Index* b_;
  Start* starts_;
};

struct MergePlan {
  /// The steps that give the result an entry.
  [[nodiscard]] OARLOCK_DEVICE uint32_t results_of(const Leg& leg) const {
    return is_union ? leg.takes_a | leg.takes_b : leg.takes_a & leg.takes_b;
  }

  bool is_union;
  int64_t tiles;
  Cut<int64_t>* cuts;
  Leg* legs;
  /// For each tile, how many entries it gives the result or, once scanned, where they start.
  int64_t* results;
};

template <class Index>
__global__ void plan_tiles(Lines a, Lines b, MergePlan plan) {
  OARLOCK_ROLLED
  for (const int64_t tile : items_of_block(plan.tiles)) {
    Leg leg = MergeTile<Index>(a, b, plan.cuts[tile], plan.cuts[tile + 1]).walk(thread_index());
    const Scanned<int> results = scan_block(count_bits(plan.results_of(leg)));
    leg.results_before = static_cast<uint16_t>(results.before);
    plan.legs[tile * kLegsPerTile + thread_index()] = leg;
    if (thread_index() == 0) plan.results[tile] = results.total;
  }
}

template <class Index>
void write_plan(const Call& call, const Lines& a, const Lines& b, const MergePlan& plan) {
  call.for_each(plan.tiles + 1, [=] __device__(int64_t tile) {
    const auto start_of = [&](int64_t line) {
      return Cut<int64_t>{line, a.offsets.as<Index>()[line], b.offsets.as<Index>()[line]};
    };
    const int64_t weight = smaller(tile * kTileWeight, a.count + a.entries + b.entries);
    plan.cuts[tile] =
        find_cut(weight, a.count, start_of, a.indices.as<Index>(), b.indices.as<Index>());
  });
  call.launch(plan_tiles<Index>, {plan.tiles, kLegsPerTile, MergeTile<Index>::kBytes}, a, b, plan);
}

/// The lines have one type. The plan's results are not yet scanned.
inline MergePlan plan_merge(const Call& call, bool is_union, const Lines& a, const Lines& b) {
  const int64_t tiles = (a.count + a.entries + b.entries) / kTileWeight + 1;
  const MergePlan plan{is_union, tiles, call.room<Cut<int64_t>>(tiles + 1),
                       call.room<Leg>(tiles * kLegsPerTile), call.room<int64_t>(tiles + 1)};
  visit_index_type(a.is_wide(), [&]<class Index>(Index) { write_plan<Index>(call, a, b, plan); });
  return plan;
}

}  // namespace oarlock::gpu::elementwise
