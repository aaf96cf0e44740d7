// Scores, for both paths and both directions, and the one hook that may change them.
#pragma once

#include <cstdint>

#include "backends/cpu/attention/key_feed.h"
#include "backends/cpu/attention/panel_products.h"
#include "backends/cpu/attention/row_products.h"
#include "backends/cpu/attention/schedule.h"

OARLOCK_BEGIN_TARGET

/// Which pairs a line of scores belongs to. One of the steps is 0: a line has one key on the panel
/// path, and one row on the row path.
struct PairLine {
  [[nodiscard]] PlanRow row(int place) const {
    return rows[static_cast<int64_t>(place) * row_step];
  }
  [[nodiscard]] int32_t key(int place) const {
    return keys[static_cast<int64_t>(place) * key_step];
  }

  const Bundle& bundle;
  const PlanRow* rows;
  int row_step;
  const int32_t* keys;
  int key_step;
  int count;
};

/// A hook sees each line of scaled scores before softmax. This one compiles to nothing.
struct PlainScores {
  template <class T>
  OARLOCK_INLINE void operator()(T* /*scores*/, const PairLine& /*pairs*/) const {}
};

template <int kVectors, class T, class Hook>
void score_chunk(const Place& place, const Band& band, const Loaded<KeyChunk, T>& chunk,
                 const T* query_columns, int width, const Hook& hook, T* scores) {
  dot_with_panel<kVectors>(chunk.keys, chunk.list.count, query_columns, width, scores,
                           chunk.upcoming);
  const PlanRow* rows = &place.group->rows[band.first_row];
  for (int key = 0; key < chunk.list.count; ++key) {
    hook(scores + key * kPanelRows<T>,
         {*place.bundle, rows, 1, &chunk.list.keys[key], 0, band.rows});
  }
}

/// `companions` are rows to prefetch along with the keys.
template <class T, class Hook>
void score_pairs(const Place& place, const Loaded<PairBatch, T>& batch, Segments segments,
                 const T* const* companions, const PaddedRows<T>& queries, int width,
                 const Hook& hook, T* scores) {
  dot_pairs(segments, batch.keys, companions, queries, width, scores);
  for (const auto [row, first, count] : segments) {
    hook(scores + first,
         {*place.bundle, &place.group->rows[row], 0, &batch.list.keys[first], 1, count});
  }
}

template <bool kUseMasks>
auto masks_of(const KeyChunk& chunk, int first_key) {
  if constexpr (kUseMasks) {
    return &chunk.rows[first_key];
  } else {
    return NoMasks{};
  }
}

/// Calls visit(first row, the panel's bands) for each panel of the group that has bands.
template <class T, class Visit>
void for_each_panel(const Group& group, const Visit& visit) {
  const auto panel_of = [](const Band& band) { return band.first_row / kPanelRows<T>; };
  for (auto first = group.bands.begin(); first != group.bands.end();) {
    auto end = first + 1;
    while (end != group.bands.end() && panel_of(*end) == panel_of(*first)) {
      ++end;
    }
    visit(static_cast<int>(panel_of(*first) * kPanelRows<T>), std::span(first, end));
    first = end;
  }
}

OARLOCK_END_TARGET
