// Bringing a group's keys and values to the kernels, for both directions.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/key_tables.h"
#include "backends/cpu/attention/panel_products.h"
#include "backends/cpu/attention/products.h"
#include "backends/cpu/attention/rows.h"
#include "backends/cpu/attention/schedule.h"
#include "backends/cpu/prefetch.h"
#include "base/parallel.h"

OARLOCK_BEGIN_TARGET

/// A batch, with the row of k and of v for each of its keys.
template <class T>
struct LoadedBatch {
  const PairBatch& list;
  const T* const* keys;
  const T* const* values;
  /// What the products should prefetch meanwhile.
  PrefetchQueue* upcoming;
};

template <class Storage>
class KeyFeed {
 public:
  KeyFeed(const attention::Inputs<Storage>& in, const KeyTables<Storage>& tables,
          PanelProducts<Storage>& products)
      : in_(in),
        tables_(tables),
        products_(products),
        keys_(in.head_size),
        values_(in.value_size) {}

  /// Turns to a group. `next` is where the thread goes after it, if known.
  void start(const Place& place, const Place& next) {
    group_ = place.group;
    // Keys that are hidden, or are another task's, take time too.
    count_work(group_->work);
    choice_ = {place.keys, in_.key_filter(place.bundle->batch)};
    const KeyTable<Storage> table = tables_.open(place.bundle->key_head);
    keys_.choose(table.keys);
    values_.choose(table.values);
    if (!group_->bands.empty())
      products_.start_group(table, place.bundle->key_head, group_->bounds);
    upcoming_.clear();
    if (next.group == nullptr) return;
    const Group& group = *next.group;
    upcoming_.add(group.rows.data(), group.size());
    if (!group.lists.empty()) return expect_list(next);
    upcoming_.add(group.ends.data(), group.size());
    upcoming_.add(group.scattered.data(),
                  std::min<int64_t>(std::ssize(group.scattered), PairBatch::kCapacity));
    if (group.is_tiled) return;
    if (!group.bands.empty()) {
      expect_new_keys(place, next);
    } else if (&group == group_ && group.size() > 1 && !group.runs.empty()) {
      expect_next_piece(next);
    }
  }

  /// Prefetches a group's rows of a tensor that has one for each query, if they are evenly spaced
  /// or in tiles.
  template <class Element>
  void expect_rows(const Place& place, const attention::Heads<Element>& tensor, int width) {
    if (place.group == nullptr || tensor.column_stride != 1) return;
    const int rows = place.group->size();
    if (place.group->is_tiled && place.bundle->heads == 1) {
      std::array<int32_t, kMaxGroupRows>& queries = tiled_queries_[place.group == group_ ? 0 : 1];
      std::ranges::transform(place.group->rows, queries.begin(), &PlanRow::query);
      return upcoming_.add_rows(tensor.row(place.bundle->batch, place.bundle->first_head, 0), rows,
                                tensor.row_stride, width, queries.data());
    }
    const Element* first = place.row_in(tensor, 0);
    const int64_t stride = rows > 1 ? place.row_in(tensor, 1) - first : 0;
    if (place.row_in(tensor, rows - 1) - first == (rows - 1) * stride) {
      upcoming_.add_rows(first, rows, stride, width);
    }
  }

  [[nodiscard]] bool reaches(const Band& band) const { return choice_.range.meets(band.bounds); }

  /// The products take each chunk before it is visited.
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
      // Chosen blocks end anywhere, whereas a pattern's runs mostly go on, into the next piece too.
      const bool goes_on = group_->lists.empty() ||
                           (more && following->keys[following->count - 1] - chunk->keys[0] ==
                                        chunk->count + following->count - 1);
      products_.take_step({&band, chunk, &queue, band.cold && chunk->is_one_run() && goes_on});
      visit(*chunk);
    }
  }

  template <class Visit>
  void for_each_batch(const Visit& visit) {
    const int64_t bytes_per_key = sizeof(Storage) * (in_.head_size + in_.value_size);
    for (PairReader reader(*group_, choice_, bytes_per_key); reader.read(batch_);) {
      count_work(kWorkPerStep);
      const int count = batch_.count + PairBatch::kLookahead;
      visit(LoadedBatch<Storage>{batch_, keys_.load_rows(batch_.keys.data(), count),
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

  /// The start of the next group's keys, which nothing else would ask for in time.
  void expect_list(const Place& next) {
    if (next.group->bands.empty()) return;
    ListReader reader(next.group->lists[0], {next.keys, in_.key_filter(next.bundle->batch)});
    const int count = reader.read(next_keys_.data(), KeyChunk::kCapacity);
    const Matrix<const Storage> keys = tables_.peek(next.bundle->key_head).keys;
    if (keys.column_stride != 1) return;
    upcoming_.add_rows(keys.data, count, keys.row_stride, in_.head_size, next_keys_.data());
  }

  /// The keys that come into view when a window slides on, or in the next piece of a split group.
  void expect_new_keys(const Place& place, const Place& next) {
    const auto end_of = [](const Place& at) { return std::min(at.keys.end, at.group->bounds.end); };
    const int64_t first = next.bundle == place.bundle ? end_of(place) : next.group->bounds.first;
    const int64_t end = std::min<int64_t>(end_of(next), first + int64_t{2} * kMaxGroupRows);
    if (end <= first) return;
    const auto expect = [&](Matrix<const Storage> matrix, int width) {
      if (matrix.column_stride != 1) return;
      upcoming_.add_rows(matrix.data + first * matrix.row_stride, end - first, matrix.row_stride,
                         width);
    };
    const KeyTable<Storage> table = tables_.peek(next.bundle->key_head);
    expect(table.keys, in_.head_size);
    expect(table.values, in_.value_size);
  }

  /// Siblings ask for their values while they score their keys. Asking for the next keys while they
  /// add those values keeps the memory busy throughout.
  void expect_next_piece(const Place& next) {
    const KeyRun run = clip(group_->runs.back(), next.keys.first, next.keys.end);
    const Matrix<const Storage> keys = tables_.peek(next.bundle->key_head).keys;
    if (keys.column_stride != 1) return;
    upcoming_.add_rows(keys.data + run.start * keys.row_stride, run.count,
                       run.step * keys.row_stride, in_.head_size);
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
    const KeyTable<Storage> table{keys_.matrix(), values_.matrix()};
    if (!table.holds_values_in_keys(in_.head_size, in_.value_size))
      expect(table.values, in_.value_size);
    if (!group_->lists.empty()) {
      next_chunk_.spread_over(std::max(
          KeyChunk::kCapacity / 8 * ceil_div(in_.head_size, kColumnsPerSum) + in_.value_size / 8,
          1));
    }
    return next_chunk_;
  }

  const attention::Inputs<Storage>& in_;
  typename KeyTables<Storage>::Reader tables_;
  PanelProducts<Storage>& products_;
  int64_t work_to_next_poll_ = work_per_poll(in_);
  const Group* group_ = nullptr;
  KeyChoice choice_;
  PrefetchQueue upcoming_;
  PrefetchQueue next_chunk_;
  RowLoader<Storage> keys_;
  RowLoader<Storage> values_;
  std::array<KeyChunk, 2> chunks_;
  std::array<int32_t, KeyChunk::kCapacity> next_keys_;
  /// This group's, and the next one's.
  std::array<std::array<int32_t, kMaxGroupRows>, 2> tiled_queries_;
  PairBatch batch_;
};

OARLOCK_END_TARGET
