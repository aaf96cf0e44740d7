// Adding a relative bias to the scores, and summing its gradient, with no gather.
//
// The table is held backwards, with a bundle's heads side by side. Neighbouring rows of a panel
// then mostly have neighbouring entries, for any key. So a vector of scores takes one load for each
// stretch of such rows: one along a text, and one for each line of an image's tile.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/panel_products.h"
#include "backends/cpu/attention/schedule.h"
#include "ops/attention/relative_bias.h"

OARLOCK_BEGIN_TARGET

template <class T>
class TableBias {
 public:
  explicit TableBias(const attention::RelativeBias& bias) : bias_(bias) {}

  OARLOCK_NOINLINE void start(const Place& place) {
    if (place.bundle->first_head != first_head_) read_table(*place.bundle);
    rows_ = place.group->rows;
    for (int row = 0; const PlanRow own : rows_) {
      positions_[row++] = bias_.queries[own.query];
    }
    stretched_band_ = nullptr;
  }

  /// Pairs that the band lacks get any value.
  OARLOCK_NOINLINE void add_to(const Band& band, const KeyChunk& chunk, T* scores) {
    locate(band, chunk);
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      T* own = scores + vector * kLanes<T>;
      for (int next = first_stretch_[vector], end = first_stretch_[vector + 1]; next < end;) {
        if (end - next >= 4) {
          add_stretches<4>(std::exchange(next, next + 4), chunk.count, own);
        } else if (end - next >= 2) {
          add_stretches<2>(std::exchange(next, next + 2), chunk.count, own);
        } else {
          add_stretches<1>(next++, chunk.count, own);
        }
      }
    }
  }

  OARLOCK_NOINLINE void add_to(const PairBatch& batch, Segments segments, T* scores) const {
    for_each_pair(batch, segments, [=, table = table_.data()](int pair, int64_t place) {
      scores[pair] += table[place];
    });
  }

  // These two are for the pairs of the last add_to.

  OARLOCK_NOINLINE void collect(const Band& /*band*/, const KeyChunk& chunk, const T* dscores) {
    T* sums = start_collecting(int64_t{chunk.count} * first_stretch_.back());
    const int64_t step = line_step();
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      for (int own = first_stretch_[vector]; own < first_stretch_[vector + 1]; ++own) {
        const Mask mask = mask_of(stretches_[own].lanes);
        const int32_t* places = places_[own].data();
        const T* from = dscores + vector * kLanes<T>;
        for (int key = 0, count = chunk.count; key < count; ++key, from += kPanelRows<T>) {
          T* to = sums + places[key] * step;
          store(to, load(to) + masked(load(from), mask));
        }
      }
    }
  }

  OARLOCK_NOINLINE void collect(const PairBatch& batch, Segments segments, const T* dscores) {
    T* sums = start_collecting(segments.back().end() - segments.front().first);
    for_each_pair(batch, segments, [=, step = line_step()](int pair, int64_t place) {
      sums[place * step] += dscores[pair];
    });
  }

  /// Whether the sums have grown so long that they would lose precision.
  [[nodiscard]] bool is_due() const {
    return terms_ > std::max<int64_t>(kLeastTermsToHandOver, 16 * std::ssize(sums_));
  }

  /// Adds what was collected to the heads' rows, each of which is `stride` after the last.
  OARLOCK_NOINLINE void hand_over(double* rows, int64_t stride) {
    if (std::exchange(terms_, 0) == 0) return;
    const int64_t step = line_step();
    for (int64_t line = 0; line < lines(); ++line) {
      for (int64_t head = 0; head < heads_; ++head) {
        const int64_t place = line * heads_ + head;
        double sum = 0;
        for (int64_t lane = 0; lane < std::min(step, place + 1); ++lane) {
          sum += std::exchange(sums_[(place - lane) * step + lane], T{0});
        }
        rows[head * stride + entry_in(line) - bias_.first_entry] += sum;
      }
    }
  }

 private:
  using Mask = WordsOf<Vec<T>>;
  using Ints = Vec<int32_t>;

  /// Lines at either end that repeat its entry, so that only a stretch's start needs clipping.
  static constexpr int32_t kMargin = 2 * kLanes<T>;
  static constexpr int64_t kLeastTermsToHandOver = 1 << 14;
  static constexpr int64_t kMostPlacesWithVectors = 1 << 16;

  /// Rows within one vector whose entries are neighbours.
  struct Stretch {
    uint32_t lanes;
    int32_t position;
    /// From its first row's line to the place for the vector's first lane.
    int32_t shift;
  };

  [[nodiscard]] int64_t lines() const { return bias_.reach() + 2 * kMargin; }
  [[nodiscard]] int32_t entry_in(int64_t line) const {
    return bias_.last_entry -
           static_cast<int32_t>(std::clamp<int64_t>(line - kMargin, 0, bias_.reach() - 1));
  }
  /// The query's position less the key's, for the first entry held and for the last.
  [[nodiscard]] int32_t least_lag() const { return bias_.middle - bias_.last_entry; }
  [[nodiscard]] int32_t most_lag() const { return bias_.middle - bias_.first_entry; }

  /// The sums have a whole vector for each place, as a load waits long for a store that it only
  /// overlaps. A huge table cannot afford that.
  [[nodiscard]] int64_t line_step() const {
    return std::ssize(table_) <= kMostPlacesWithVectors ? kLanes<T> : 1;
  }

  OARLOCK_INLINE static Mask mask_of(uint32_t lanes) {
    return Mask{} - ((Mask{} + lanes) >> lane_numbers<Vec<T>>() & 1);
  }
  OARLOCK_INLINE static Vec<T> masked(Vec<T> values, Mask mask) {
    return reinterpret_cast<Vec<T>>(reinterpret_cast<Mask>(values) & mask);
  }

  void read_table(const Bundle& bundle) {
    first_head_ = bundle.first_head;
    heads_ = static_cast<int32_t>(bundle.heads);
    if (lines() * heads_ > INT32_MAX) throw std::bad_alloc();
    table_.resize(lines() * heads_);
    T* const first = &table_[int64_t{kMargin} * heads_];
    T* const end = first + int64_t{bias_.reach()} * heads_;
    for (int64_t head = 0; head < heads_; ++head) {
      bias_.read_backwards(first_head_ + head, first + head, heads_);
    }
    for (int64_t line = 0; line < kMargin; ++line) {
      std::copy_n(first, heads_, &table_[line * heads_]);
      std::copy_n(end - heads_, heads_, end + line * heads_);
    }
  }

  T* start_collecting(int64_t terms) {
    terms_ += terms;
    sums_.resize(table_.size() * line_step());
    return sums_.data();
  }

  void find_stretches(const Band& band) {
    stretched_band_ = &band;
    const int rows = std::min(band.rows, static_cast<int>(rows_.size()) - band.first_row);
    int count = 0;
    int64_t next_place = 0;
    int in_first_vector = 0;
    for (int row = 0; row < rows; ++row) {
      const int32_t position = positions_[band.first_row + row];
      const int32_t head = rows_[band.first_row + row].head;
      const int lane = row % kLanes<T>;
      const int64_t place = int64_t{position} * heads_ + head;
      if (lane == 0 || place != next_place) stretches_[count++] = {0, position, head - lane};
      stretches_[count - 1].lanes |= 1U << lane;
      next_place = place + 1;
      if (row < kLanes<T>) in_first_vector = count;
    }
    first_stretch_ = {0, in_first_vector, count};
  }

  OARLOCK_INLINE void locate(const Band& band, const KeyChunk& chunk) {
    if (&band != stretched_band_) find_stretches(band);
    const int count = chunk.count;
    const attention::Positions positions = bias_.keys;
    const int32_t* keys = chunk.keys.data();
    if (positions.given != nullptr) {
      std::transform(keys, keys + count, key_positions_.data(),
                     [=](int32_t key) { return positions.given[key]; });
      keys = key_positions_.data();
    }
    const Ints least = splat(least_lag() - kLanes<T>);
    const Ints most = splat(most_lag());
    const int32_t heads = heads_;
    const int32_t first_line = kMargin - least_lag();
    for (int own = 0; own < first_stretch_.back(); ++own) {
      const Stretch stretch = stretches_[own];
      for (int key = 0; key < count; key += kLanes<int32_t>) {
        // Lanes past the last key hold anything, so this must be allowed to wrap.
        auto lag = reinterpret_cast<Ints>(static_cast<uint32_t>(stretch.position) -
                                          reinterpret_cast<WordsOf<Floats>>(load(keys + key)));
        lag = lag < least ? least : lag;
        lag = lag > most ? most : lag;
        store(&places_[own][key], (lag + first_line) * heads + stretch.shift);
      }
    }
  }

  template <int kCount>
  OARLOCK_INLINE void add_stretches(int first, int keys, T* scores) const {
    Mask masks[kCount];
    for (int own = 0; own < kCount; ++own) {
      masks[own] = mask_of(stretches_[first + own].lanes);
    }
    const T* table = table_.data();
    const auto* places = &places_[first];
    for (int key = 0; key < keys; ++key, scores += kPanelRows<T>) {
      Mask bias{};
      OARLOCK_UNROLL
      for (int own = 0; own < kCount; ++own) {
        bias |= reinterpret_cast<Mask>(load(table + places[own][key])) & masks[own];
      }
      store(scores, load(scores) + reinterpret_cast<Vec<T>>(bias));
    }
  }

  template <class Visit>
  OARLOCK_INLINE void for_each_pair(const PairBatch& batch, Segments segments,
                                    const Visit& visit) const {
    const attention::Positions keys = bias_.keys;
    const int32_t least = least_lag();
    const int32_t most = most_lag();
    const int64_t heads = heads_;
    for (const auto [row, first, count] : segments) {
      const int32_t position = positions_[row];
      const int64_t start = (int64_t{kMargin} - least) * heads + rows_[row].head;
      const int32_t* own = batch.keys.data();
      for (int pair = first, end = first + count; pair < end; ++pair) {
        const int32_t lag = position - keys[own[pair]];
        visit(pair, start + std::min(std::max(lag, least), most) * heads);
      }
    }
  }

  const attention::RelativeBias& bias_;
  int64_t first_head_ = -1;
  int32_t heads_ = 0;
  std::vector<T> table_;
  std::vector<T> sums_;
  /// In those, since they were last handed over.
  int64_t terms_ = 0;

  std::span<const PlanRow> rows_;
  std::array<int32_t, kMaxGroupRows> positions_;
  const Band* stretched_band_ = nullptr;
  std::array<Stretch, kPanelRows<T>> stretches_;
  /// For each vector, and for their end.
  std::array<int, kPanelVectors + 1> first_stretch_;
  std::array<int32_t, KeyChunk::kCapacity> key_positions_{};
  /// In the table, for each stretch and each key of the chunk.
  std::array<std::array<int32_t, KeyChunk::kCapacity>, kPanelRows<T>> places_;
};

/// The table's gradient in parts, whose sum has the same bits for any number of threads. Each
/// bundle's groups are cut into a few lots, which stripes own whole.
class TableGradient {
 public:
  TableGradient(const attention::Geometry& in, const attention::RelativeBias& bias)
      : lots(count_lots(in, bias)),
        bias_(bias),
        heads_(in.heads),
        parts_(in.batches * in.heads * lots * bias.reach()) {}

  template <class T>
  void take_from(TableBias<T>& table, const Bundle& bundle, int lot) {
    const int64_t part = (bundle.batch * heads_ + bundle.first_head) * lots + lot;
    table.hand_over(&parts_[part * bias_.reach()], int64_t{lots} * bias_.reach());
  }

  void write(const MutableTensorView& gradient) const {
    bias_.write_gradient(parts_, lots, gradient);
  }

  const int lots;

 private:
  static int count_lots(const attention::Geometry& in, const attention::RelativeBias& bias) {
    constexpr int64_t kLotsInAll = 32;
    constexpr int64_t kMostSums = 1 << 22;
    const int64_t key_heads = std::max<int64_t>(in.batches * in.kv_heads, 1);
    const int64_t affordable = kMostSums / key_heads / bias.reach() / (in.heads_per_kv + 1);
    return static_cast<int>(std::clamp<int64_t>(affordable, 1, ceil_div(kLotsInAll, key_heads)));
  }

  const attention::RelativeBias& bias_;
  int64_t heads_;
  std::vector<double> parts_;
};

OARLOCK_END_TARGET
