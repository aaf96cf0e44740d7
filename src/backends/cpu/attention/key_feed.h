// Bringing a group's keys and values to the kernels, for both directions.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/key_tables.h"
#include "backends/cpu/attention/rows.h"
#include "backends/cpu/attention/schedule.h"
#include "backends/cpu/attention/widened_keys.h"
#include "backends/cpu/prefetch.h"
#include "base/parallel.h"

OARLOCK_BEGIN_TARGET

/// A chunk or a batch, with the row of k and of v for each of its keys.
template <class Keys, class T>
struct Loaded {
  const Keys& list;
  const T* const* keys;
  const T* const* values;
  /// What the products should prefetch meanwhile.
  PrefetchQueue* upcoming;
};

template <class Storage>
class KeyFeed {
 public:
  using T = SumOf<Storage>;

  KeyFeed(const attention::Inputs<Storage>& in, const KeyTables<Storage>& tables)
      : in_(in), tables_(tables), keys_(in.head_size), values_(in.value_size), widened_(in) {}

  /// Turns to a group. `next` is where the thread goes after it, if known.
  void start(const Place& place, const Place& next) {
    group_ = place.group;
    // Keys that are hidden, or are another task's, take time too.
    count_work(group_->work);
    choice_ = {place.keys, in_.key_filter(place.bundle->batch)};
    const KeyTable<Storage> table = tables_.open(place.bundle->key_head);
    keys_.choose(table.keys);
    values_.choose(table.values);
    if (HalfFloat<Storage> && !group_->bands.empty()) {
      widened_.start(table, place.bundle->key_head, group_->bounds);
    }
    upcoming_.clear();
    if (next.group == nullptr) return;
    const Group& group = *next.group;
    upcoming_.add(group.rows.data(), group.size());
    upcoming_.add(group.ends.data(), group.size());
    upcoming_.add(group.scattered.data(),
                  std::min<int64_t>(std::ssize(group.scattered), PairBatch::kCapacity));
    if (!group.bands.empty()) expect_new_keys(place, next);
  }

  /// Prefetches a group's rows of a tensor that has one for each query, if they are evenly spaced.
  template <class Element>
  void expect_rows(const Place& place, const attention::Heads<Element>& tensor, int width) {
    if (place.group == nullptr || tensor.column_stride != 1) return;
    const int rows = place.group->size();
    const Element* first = place.row_in(tensor, 0);
    const int64_t stride = rows > 1 ? place.row_in(tensor, 1) - first : 0;
    if (place.row_in(tensor, rows - 1) - first == (rows - 1) * stride) {
      upcoming_.add_rows(first, rows, stride, width);
    }
  }

  [[nodiscard]] bool reaches(const Band& band) const { return choice_.range.meets(band.bounds); }

  template <class Visit>
  void for_each_chunk(const Band& band, const Visit& visit) {
    ChunkReader reader(*group_, band, choice_);
    KeyChunk* chunk = chunks_.data();
    KeyChunk* following = chunk + 1;
    if (!reader.read(*chunk)) return;
    if (band.cold) expect_chunk(*chunk).finish();
    for (bool more = true; more; std::swap(chunk, following)) {
      count_work(kWorkPerStep);
      more = reader.read(*following);
      PrefetchQueue& queue = band.cold && more ? expect_chunk(*following) : upcoming_;
      visit(load(*chunk, queue));
    }
  }

  template <class Visit>
  void for_each_batch(const Visit& visit) {
    const int64_t bytes_per_key = sizeof(Storage) * (in_.head_size + in_.value_size);
    for (PairReader reader(*group_, choice_, bytes_per_key); reader.read(batch_);) {
      count_work(kWorkPerStep);
      const int count = batch_.count + PairBatch::kLookahead;
      visit(Loaded<PairBatch, Storage>{batch_, keys_.load_rows(batch_.keys.data(), count),
                                       values_.load_rows(batch_.keys.data(), count), &upcoming_});
    }
  }

 private:
  /// About the most that a chunk or a batch holds, in the plan's units.
  static constexpr int64_t kWorkPerStep = PairBatch::kCapacity;
  /// A few milliseconds at most.
  static constexpr int64_t kProductsPerPoll = int64_t{1} << 23;

  /// A task can take many seconds, so it looks for an interrupt as it goes.
  void count_work(int64_t work) {
    work_to_next_poll_ -= work;
    if (work_to_next_poll_ >= 0) return;
    work_to_next_poll_ = work_per_poll(in_);
    stop_if_interrupted();
  }

  static int64_t work_per_poll(const attention::Geometry& in) {
    return kProductsPerPoll / std::max(in.head_size + in.value_size, 32);
  }

  Loaded<KeyChunk, T> load(const KeyChunk& chunk, PrefetchQueue& queue) {
    if constexpr (HalfFloat<Storage>) {
      widened_.load(chunk);
      return {chunk, widened_.key_rows.data(), widened_.value_rows.data(), &queue};
    } else {
      return {chunk, keys_.load_rows(chunk.keys.data(), chunk.count),
              values_.load_rows(chunk.keys.data(), chunk.count), &queue};
    }
  }

  /// The keys that come into view when a window slides on, or in the next piece of a split group.
  void expect_new_keys(const Place& place, const Place& next) {
    const auto end_of = [](const Place& at) { return std::min(at.keys.end, at.group->bounds.end); };
    const int64_t first = next.bundle == place.bundle ? end_of(place) : next.group->bounds.first;
    const int64_t end = std::min<int64_t>(end_of(next), first + int64_t{2} * kMaxGroupRows);
    tables_.peek(next.bundle->key_head).expect({first, end}, in_, upcoming_);
  }

  PrefetchQueue& expect_chunk(const KeyChunk& chunk) {
    // The products of one chunk issue about this many times.
    const int issues = (KeyChunk::kCapacity + in_.value_size) / 8;
    const int64_t bytes = sizeof(Storage) * KeyChunk::kCapacity * (in_.head_size + in_.value_size);
    next_chunk_.clear(bytes / issues);
    const auto expect = [&](Matrix<const Storage> matrix, int width) {
      if (matrix.column_stride != 1) return;
      next_chunk_.add_rows(matrix.data, chunk.count, matrix.row_stride, width, chunk.keys.data());
    };
    expect(keys_.matrix(), in_.head_size);
    expect(values_.matrix(), in_.value_size);
    return next_chunk_;
  }

  const attention::Inputs<Storage>& in_;
  typename KeyTables<Storage>::Reader tables_;
  int64_t work_to_next_poll_ = work_per_poll(in_);
  const Group* group_ = nullptr;
  KeyChoice choice_;
  PrefetchQueue upcoming_;
  PrefetchQueue next_chunk_;
  RowLoader<Storage> keys_;
  RowLoader<Storage> values_;
  WidenedKeys<Storage> widened_;
  std::array<KeyChunk, 2> chunks_;
  PairBatch batch_;
};

OARLOCK_END_TARGET
