// The soft cap, the biases and dropout on the panel path, for a lane's items of one tile at a time.
// What depends on the query or the key alone is worked out once.
#pragma once

#include "backends/gpu/attention/adjusting.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// A query or a key, as its pairs need it.
struct Side {
  static constexpr int64_t kIrregular = INT64_MIN;

  /// -1 for none.
  int32_t index;
  /// Its part of dropout's draw.
  uint32_t word;
  /// For a query whose keys are one range, a pair's place in the bias is this plus the key.
  /// Forward, it is this plus the key's `origin`, in bytes from the start of all heads.
  int64_t origin;
  int32_t position;
};

template <class T>
OARLOCK_DEVICE int64_t bytes_to(const Matrices<T>& bias, Head head, int64_t place) {
  return (bias.start(head) - bias.data + place * bias.row_stride) * int64_t{sizeof(T)};
}

template <Pass kPass, class T>
OARLOCK_DEVICE Side side_of(const Job<T>& job, Head head, int32_t index, bool is_query) {
  Side side{index, static_cast<uint32_t>(index), Side::kIrregular, 0};
  if (index < 0) return side;
  if (const auto& table = job.adjustments.table; table.values != nullptr) {
    side.position = is_query ? table.queries[index] : table.keys[index];
  }
  if (job.adjustments.least_kept > 0) {
    const Draws draws(*job.adjustments.seed, head.batch);
    if (is_query) {
      // With a bias, no heads are joined. Nor are they where rows are keys.
      job.unjoin(head, index);
      side.word = draws.query_word(head.index, index);
    } else {
      draws.make_key_words(side.word);
    }
  }
  const Matrices<T>& bias = job.adjustments.bias;
  if (kPass == Pass::kForward && !is_query)
    side.origin = index * bias.row_stride * int64_t{sizeof(T)};
  if (is_query && bias.data != nullptr) {
    const int64_t* runs = job.pattern.offsets + job.line_of(head, index);
    if (runs[1] - runs[0] == 1 && job.pattern.runs[runs[0]].step == 1) {
      side.origin = job.pattern.pairs_before[runs[0]] - job.pattern.runs[runs[0]].start;
      if (kPass == Pass::kForward) side.origin = bytes_to(bias, head, side.origin);
    }
  }
  return side;
}

template <class Shape>
class TileAdjuster {
 public:
  using T = typename Shape::T;
  using Sum = SumOf<T>;
  using Tiles = typename Shape::Tiles;
  static constexpr int kItems = Tiles::kItems;
  using Items = Sum[kItems];

  /// `rows` are the warp's.
  OARLOCK_DEVICE TileAdjuster(const Job<T>& job, const Head& head, const int32_t* rows)
      : job_(job), head_(head) {
    if constexpr (Shape::kAdjusts) {
      OARLOCK_UNROLL
      for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
        const int32_t index = rows[Tiles::row_of(row * Tiles::kNeighbours)];
        rows_[row] = side_of<Shape::kPass>(job, head, index, /*is_query=*/!kRowsAreKeys);
      }
    }
  }

  [[nodiscard]] OARLOCK_DEVICE bool has_row(int row) const { return rows_[row].index >= 0; }

  // In these, `columns` are the tile's, and `pairs` has a bit for each item that the pattern has.

  OARLOCK_DEVICE void adjust(Items& scores, const Side* columns, uint32_t pairs) const {
    Items slopes;
    int64_t places[kItems];
    adjust(scores, columns, pairs, slopes, places);
  }

  OARLOCK_DEVICE void drop(Items& weights, const Side* columns) const {
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      weights[item] *= kept(columns, item);
    }
  }

  /// As the plain `differentiate`, but a weight is 0 if it is dropped.
  template <class SummaryOf>
  OARLOCK_DEVICE void differentiate(Items& scores, Items& gradients, const Side* columns,
                                    uint32_t pairs, SummaryOf summary_of) const {
    Items slopes;
    int64_t places[kItems] = {};
    Items keeps;
    adjust(scores, columns, pairs, slopes, places);
    const bool drops = settings().least_kept > 0;
    if (drops) {
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        keeps[item] = kept(columns, item);
        gradients[item] *= keeps[item] * settings().gain;
      }
    }
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      attention::differentiate(scores[item], gradients[item], summary_of(item));
      if (drops) scores[item] *= keeps[item];
    }
    if (!kRowsAreKeys && settings().dscores != nullptr) {
      Sum* dscores = settings().dscores + job_.place_of(head_, 0, settings().pairs);
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        if (has(pairs, item)) dscores[places[item]] = gradients[item];
      }
    }
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      gradients[item] *= slopes[item];
    }
  }

 private:
  static constexpr bool kRowsAreKeys = Shape::kPass == Pass::kKeys;
  static constexpr bool kIsForward = Shape::kPass == Pass::kForward;
  static constexpr uint32_t kAllPairs = (1U << kItems) - 1;

  [[nodiscard]] OARLOCK_DEVICE const Adjustments<T>& settings() const { return job_.adjustments; }

  OARLOCK_DEVICE static bool has(uint32_t pairs, int item) { return (pairs >> item & 1) != 0; }

  /// 1 or 0.
  [[nodiscard]] OARLOCK_DEVICE Sum kept(const Side* columns, int item) const {
    uint32_t draw = rows_[Tiles::own_row_of(item)].word + columns[Tiles::line_of(item)].word;
    oarlock::attention::scramble(draw);
    return draw < settings().least_kept ? 0 : 1;
  }

  /// From products of rows and columns to scores, which are -inf where there is no pair.
  OARLOCK_DEVICE void adjust(Items& scores, const Side* columns, uint32_t pairs, Items& slopes,
                             int64_t (&places)[kItems]) const {
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      scores[item] *= job_.scale;
      slopes[item] = 1;
    }
    if (settings().softcap > 0) {
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        cap(scores[item], slopes[item]);
      }
    }
    if (const Matrices<T>& bias = settings().bias; bias.data != nullptr) {
      locate(columns, pairs, places);
      const T* values = bias.start(head_);
      const auto* bytes = reinterpret_cast<const char*>(bias.data);
      T own[kItems] = {};
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        if (!has(pairs, item)) continue;
        own[item] = kIsForward ? *reinterpret_cast<const T*>(bytes + places[item])
                               : values[places[item] * bias.row_stride];
      }
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        scores[item] += widen(own[item]);
      }
    }
    if (const Table<Sum>& table = settings().table; table.values != nullptr) {
      // From one lane, so that the compiler does not work it out again for each pair.
      const Sum* middle = shuffle(table.of(head_) + table.middle, 0);
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        const int32_t row = rows_[Tiles::own_row_of(item)].position;
        const int32_t column = columns[Tiles::line_of(item)].position;
        const int32_t distance = kRowsAreKeys ? row - column : column - row;
        scores[item] += middle[smaller(larger(distance, -table.middle), table.middle)];
      }
    }
    if (pairs == kAllPairs) return;
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      if (!has(pairs, item)) scores[item] = -infinity<Sum>();
    }
  }

  OARLOCK_DEVICE void cap(Sum& score, Sum& slope) const {
    constexpr bool kNeedsSlope = !kIsForward;
    const Sum limit = settings().softcap;
    if constexpr (!kIsHalf<T>) {
      if (kNeedsSlope) slope = slope_of(score, limit);
      score = limit * bend_of(score, limit);
    } else if constexpr (Tiles::kRounds) {
      const float bend = rough_tanh(score * settings().inverse_softcap);
      slope = multiply_add(-bend, bend, 1.0F);
      score = limit * bend;
    } else {
      const float ratio = score * settings().inverse_softcap;
      if (kNeedsSlope) {
        const float decay = exponential(-2 * fabsf(ratio));
        slope = 4 * decay * quick_inverse((1 + decay) * (1 + decay));
      }
      score = limit * tanhf(ratio);
    }
  }

  /// The pairs' places in the bias.
  OARLOCK_DEVICE void locate(const Side* columns, uint32_t pairs, int64_t (&places)[kItems]) const {
    uint32_t irregular = 0;
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      const Side& row = rows_[Tiles::own_row_of(item)];
      const Side& column = columns[Tiles::line_of(item)];
      const int64_t origin = (kRowsAreKeys ? column : row).origin;
      irregular |= origin == Side::kIrregular ? 1U << item : 0;
      const auto key = static_cast<uint32_t>((kRowsAreKeys ? row : column).index);
      // Unsigned, as a side that is irregular or missing makes nonsense.
      places[item] =
          static_cast<int64_t>(static_cast<uint64_t>(origin) + (kIsForward ? column.origin : key));
    }
    irregular &= pairs;
    OARLOCK_ROLLED
    for (int item = 0; irregular >> item != 0; ++item) {
      if (!has(irregular, item)) continue;
      // Registers cannot be indexed at run time.
      const int32_t row = Tiles::own_row_of(item) == 0 ? rows_[0].index : rows_[kLastRow].index;
      const int32_t column = columns[Tiles::line_of(item)].index;
      int64_t place = search_place(job_.pattern, job_.line_of(head_, kRowsAreKeys ? column : row),
                                   kRowsAreKeys ? row : column);
      if (kIsForward) place = bytes_to(settings().bias, head_, place);
      OARLOCK_UNROLL
      for (int own = 0; own < kItems; ++own) {
        if (own == item) places[own] = place;
      }
    }
  }

  static constexpr int kLastRow = Tiles::kRowsPerLane - 1;

  const Job<T>& job_;
  const Head& head_;
  Side rows_[Tiles::kRowsPerLane] = {};
};

}  // namespace oarlock::gpu::attention
