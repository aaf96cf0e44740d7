// Reading a group's keys from the plan, a cache-sized batch at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "backends/cpu/attention/plan.h"
#include "backends/cpu/target.h"
#include "core/pattern/runs.h"
#include "ops/attention/problem.h"

OARLOCK_BEGIN_TARGET

/// The keys that a task looks at. Others never reach a batch, so their memory is never read.
struct KeyChoice {
  KeyRange range;
  attention::KeyFilter filter;
};

/// Moves keys from the front of `run` to `keys`, until it is empty or there are `room` of them.
OARLOCK_INLINE int take_keys(KeyRun& run, int room, attention::KeyFilter filter, int32_t* keys) {
  if (filter.flags == nullptr) {
    const KeyRun taken = take_front(run, std::min(run.count, room));
    for (int i = 0; i < taken.count; ++i) {
      keys[i] = taken.start + i * taken.step;
    }
    return taken.count;
  }
  int count = 0;
  while (run.count > 0 && count < room) {
    const KeyRun taken = take_front(run, std::min(run.count, room - count));
    for (int i = 0; i < taken.count; ++i) {
      keys[count] = taken.start + i * taken.step;
      count += filter.flags[keys[count] * filter.stride] != 0 ? 1 : 0;
    }
  }
  return count;
}

/// Some keys of a band.
struct KeyChunk {
  // A multiple of every tile's size, whose scores, keys and values fit in the first cache.
  static constexpr int kCapacity = 96;

  int count = 0;
  /// Whether some row of the band lacks some key.
  bool masked = false;
  std::array<int32_t, kCapacity> keys;
  /// For each key, a bit for each row that attends to it.
  std::array<uint32_t, kCapacity> rows;
};

class ChunkReader {
 public:
  ChunkReader(const Group& group, const Band& band, const KeyChoice& choice)
      : spans_(group.spans_of(band)), choice_(choice), all_rows_(~0U >> (32 - band.rows)) {}

  /// Returns false once no key is left.
  bool read(KeyChunk& chunk) {
    int count = 0;
    bool masked = false;
    while (count < KeyChunk::kCapacity && (open_.keys.count > 0 || !spans_.empty())) {
      if (open_.keys.count == 0) {
        open_ = {clip(spans_[0].keys, choice_.range.first, choice_.range.end), spans_[0].rows};
        spans_ = spans_.subspan(1);
      }
      const int added =
          take_keys(open_.keys, KeyChunk::kCapacity - count, choice_.filter, &chunk.keys[count]);
      std::fill_n(&chunk.rows[count], added, open_.rows);
      masked |= open_.rows != all_rows_;
      count += added;
    }
    chunk.count = count;
    chunk.masked = masked;
    return count > 0;
  }

 private:
  std::span<const Span> spans_;
  KeyChoice choice_;
  uint32_t all_rows_;
  Span open_{};
};

/// Consecutive keys of a PairBatch that belong to one row.
struct Segment {
  int row;
  int first;
  int count;
};

/// Pairs of the row path, from several rows, so that short rows still make long loops.
struct PairBatch {
  // A row is cut into segments from its own start, so its sums do not depend on its neighbours.
  static constexpr int kSegmentCapacity = 128;
  static constexpr int kCapacity = 512;
  static constexpr int kMaxSegments = kMaxGroupRows + kCapacity / kSegmentCapacity;

  [[nodiscard]] std::span<const Segment> segments() const {
    return {segment_list.data(), static_cast<size_t>(segment_count)};
  }

  int count = 0;
  int segment_count = 0;
  std::array<int32_t, kCapacity> keys;
  std::array<Segment, kMaxSegments> segment_list;
};

class PairReader {
 public:
  PairReader(const Group& group, const KeyChoice& choice)
      : group_(group),
        choice_(choice),
        takes_all_(choice.filter.flags == nullptr && choice.range.covers(group.bounds)),
        row_(group.runs.empty() ? group.size() : 0) {}

  /// Returns false once no pair is left.
  bool read(PairBatch& batch) {
    int count = 0;
    int segments = 0;
    while (row_ < group_.size() && count + PairBatch::kSegmentCapacity <= PairBatch::kCapacity) {
      const int added = read_segment(&batch.keys[count]);
      if (added > 0) batch.segment_list[segments++] = {row_, count, added};
      if (added < PairBatch::kSegmentCapacity) ++row_;
      count += added;
    }
    batch.count = count;
    batch.segment_count = segments;
    return count > 0;
  }

 private:
  OARLOCK_INLINE int read_segment(int32_t* keys) {
    constexpr int kRoom = PairBatch::kSegmentCapacity;
    const KeyRun* next = group_.runs.data() + next_run_;
    const KeyRun* end = group_.runs.data() + group_.run_starts[row_ + 1];
    int count = open_.count > 0 ? take_keys(open_, kRoom, choice_.filter, keys) : 0;
    while (next != end && count < kRoom) {
      const KeyRun run = *next++;
      if (takes_all_ && run.count <= 2 && count + 2 <= kRoom) {
        // Scattered keys come in ones and twos, which no branch could predict.
        keys[count] = run.start;
        keys[count + 1] = run.last();
        count += run.count;
      } else {
        open_ = clip(run, choice_.range.first, choice_.range.end);
        count += take_keys(open_, kRoom - count, choice_.filter, keys + count);
      }
    }
    next_run_ = next - group_.runs.data();
    return count;
  }

  const Group& group_;
  KeyChoice choice_;
  bool takes_all_;
  int row_;
  int64_t next_run_ = 0;
  KeyRun open_;
};

OARLOCK_END_TARGET
