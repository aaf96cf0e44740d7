// The soft cap, the biases and dropout on the panel path, for a lane's items of a chunk. What
// depends on the query or the key alone is worked out once, and an option is tested once a chunk.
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
  int64_t origin;
  int32_t position;
};

/// A chunk's columns.
template <int kLines>
struct Sides {
  Side of[kLines];
  /// The first of them, if they are consecutive and the pattern gives them to every row. Else -1.
  int32_t first;
};

template <class T>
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
  if (is_query && job.adjustments.bias.data != nullptr) {
    const int64_t* runs = job.pattern.offsets + job.line_of(head, index);
    if (runs[1] - runs[0] == 1 && job.pattern.runs[runs[0]].step == 1) {
      side.origin = job.pattern.pairs_before[runs[0]] - job.pattern.runs[runs[0]].start;
    }
  }
  return side;
}

/// In its calls, `pairs_of(tile)` has a bit for each of the tile's items that is a pair.
template <class Shape>
class ChunkAdjuster {
 public:
  using T = typename Shape::T;
  using Sum = SumOf<T>;
  using Tiles = typename Shape::Tiles;
  using Dots = Sum[Shape::kLines / kTile][Tiles::kItems];
  using Columns = Sides<Shape::kLines>;

  /// `rows` are the worker's.
  OARLOCK_DEVICE ChunkAdjuster(const Job<T>& job, const Head& head, const int32_t* rows)
      : job_(job), head_(head) {
    if constexpr (Shape::kAdjusts) {
      OARLOCK_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row) {
        const int32_t index = rows[Tiles::row_of(row * Tiles::kNeighbours)];
        rows_[row] = side_of(job, head, index, /*is_query=*/!kRowsAreKeys);
      }
    }
  }

  [[nodiscard]] OARLOCK_DEVICE bool has_row(int row) const { return rows_[row].index >= 0; }

  /// From products of rows and columns to scores, but for a factor, which it gives. Each step takes
  /// in the factor of the one before, and so saves a multiplication for each pair. The `slopes` are
  /// written backward, if there is a soft cap.
  template <class PairsOf>
  OARLOCK_DEVICE Sum adjust(Dots& dots, Dots& slopes, const Columns& columns,
                            PairsOf pairs_of) const {
    Sum factor = job_.scale;
    if (settings().softcap > 0) {
      bend(dots, slopes);
      factor = kIsHalf<T> ? settings().panel_softcap : settings().softcap;
    }
    if (settings().bias.data != nullptr) {
      add_bias(dots, factor, columns, pairs_of);
      factor = 1;
    }
    if (settings().table.values != nullptr) {
      add_table(dots, factor, columns);
      factor = 1;
    }
    return factor;
  }

  [[nodiscard]] OARLOCK_DEVICE bool keeps(const Columns& columns, int tile, int item) const {
    uint32_t draw = row_of(item).word + column_of(columns, tile, item).word;
    oarlock::attention::scramble(draw);
    return draw >= settings().least_kept;
  }

  /// Writes the scores' gradients, if the bias's is wanted, and takes them through the soft cap.
  template <class PairsOf>
  OARLOCK_DEVICE void pass_back(Dots& gradients, const Dots& slopes, const Columns& columns,
                                PairsOf pairs_of) const {
    if (!kRowsAreKeys && settings().dscores != nullptr) {
      Sum* dscores = settings().dscores + job_.place_of(head_, 0, settings().pairs);
      if (columns.first >= 0) {
        for_each_in_a_row(gradients, dscores, columns, [&](Sum own, Sum& to, int tile, int item) {
          if (has(pairs_of(tile), item)) to = own;
        });
      } else {
        for_each_tile(columns, pairs_of, [&](int tile, uint32_t pairs, const TilePlaces& places) {
          OARLOCK_UNROLL
          for (int item = 0; item < kItems; ++item) {
            if (has(pairs, item)) dscores[places[item]] = gradients[tile][item];
          }
        });
      }
    }
    if (settings().softcap > 0) {
      for_each_item(gradients, [&](Sum& own, int tile, int item) { own *= slopes[tile][item]; });
    }
  }

 private:
  static constexpr bool kRowsAreKeys = Shape::kPass == Pass::kKeys;
  static constexpr int kItems = Tiles::kItems;
  static constexpr int kRowsPerLane = Tiles::kRowsPerLane;
  using TilePlaces = int64_t[kItems];
  static_assert(Shape::kLines <= kTableMargin);

  [[nodiscard]] OARLOCK_DEVICE const Adjustments<T>& settings() const { return job_.adjustments; }

  OARLOCK_DEVICE static bool has(uint32_t pairs, int item) { return (pairs >> item & 1) != 0; }

  [[nodiscard]] OARLOCK_DEVICE const Side& row_of(int item) const {
    return rows_[Tiles::own_row_of(item)];
  }
  OARLOCK_DEVICE static const Side& column_of(const Columns& columns, int tile, int item) {
    return columns.of[tile * kTile + Tiles::line_of(item)];
  }
  /// From the lane's first column. It is a constant, which becomes part of a load's instruction.
  OARLOCK_DEVICE static int step_to(int tile, int item) {
    return tile * kTile + (Tiles::line_of(item) - Tiles::line_of(0));
  }

  /// Leaves the tanh, which the cap is still to multiply.
  OARLOCK_DEVICE void bend(Dots& dots, Dots& slopes) const {
    constexpr bool kNeedsSlope = Shape::kPass != Pass::kForward;
    if constexpr (!kIsHalf<T>) {
      for_each_item(dots, [&](Sum& dot, int tile, int item) {
        if (kNeedsSlope) slopes[tile][item] = slope_of(dot * job_.scale, settings().softcap);
        dot = bend_of(dot * job_.scale, settings().softcap);
      });
    } else if (Tiles::kRounds || job_.rounds) {
      for_each_item(dots, [&](float& dot, int tile, int item) {
        dot = rough_tanh(dot * settings().scale_over_softcap);
        if (kNeedsSlope) slopes[tile][item] = multiply_add(-dot, dot, 1.0F);
      });
    } else {
      for_each_item(dots, [&](float& dot, int tile, int item) {
        const float ratio = dot * settings().scale_over_softcap;
        if (kNeedsSlope) {
          const float decay = exponential(-2 * fabsf(ratio));
          slopes[tile][item] = 4 * decay * quick_inverse((1 + decay) * (1 + decay));
        }
        dot = tanhf(ratio);
      });
    }
  }

  template <class PairsOf>
  OARLOCK_DEVICE void add_bias(Dots& dots, Sum factor, const Columns& columns,
                               PairsOf pairs_of) const {
    const T* values = settings().bias.start(head_);
    const int64_t stride = settings().bias.row_stride;
    if (!kRowsAreKeys && stride == 1 && columns.first >= 0) {
      return for_each_in_a_row(dots, values, columns, [&](Sum& dot, T bias, int, int) {
        dot = multiply_add(dot, factor, widen(bias));
      });
    }
    for_each_tile(columns, pairs_of, [&](int tile, uint32_t pairs, const TilePlaces& places) {
      T own[kItems] = {};
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        if (has(pairs, item)) own[item] = values[places[item] * stride];
      }
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        dots[tile][item] = multiply_add(dots[tile][item], factor, widen(own[item]));
      }
    });
  }

  OARLOCK_DEVICE void add_table(Dots& dots, Sum factor, const Columns& columns) const {
    const Table<Sum>& table = settings().table;
    const Sum* middle = table.of(head_) + table.middle;
    const auto& positions = kRowsAreKeys ? table.queries : table.keys;
    constexpr int kSign = kRowsAreKeys ? -1 : 1;
    if (positions.given == nullptr && columns.first >= 0) {
      // The table's margins stand in for clipping each pair's distance.
      const Sum* firsts[kRowsPerLane];
      OARLOCK_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row) {
        const int32_t gap =
            positions.first + columns.first + Tiles::line_of(0) - rows_[row].position;
        firsts[row] =
            middle + kSign * smaller(larger(gap, -table.middle - kTableMargin), table.middle);
      }
      return for_each_item(dots, [&](Sum& dot, int tile, int item) {
        const Sum* first = firsts[Tiles::own_row_of(item)];
        const int step = kSign * step_to(tile, item);
        dot = multiply_add(dot, factor, first[step]);
      });
    }
    OARLOCK_UNROLL
    for (int tile = 0; tile < Shape::kLines / kTile; ++tile) {
      // From one lane, or the compiler would spill to hold all the tiles' addresses at once.
      middle = shuffle(middle, 0);
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        const int32_t gap = column_of(columns, tile, item).position - row_of(item).position;
        const Sum bias = middle[smaller(larger(kSign * gap, -table.middle), table.middle)];
        dots[tile][item] = multiply_add(dots[tile][item], factor, bias);
      }
    }
  }

  /// Visits the items with their elements of `of_pairs`. A query's consecutive keys lie together
  /// there, whatever its runs. A missing query gets the first elements.
  template <class Element, class Visit>
  OARLOCK_DEVICE void for_each_in_a_row(Dots& dots, Element* of_pairs, const Columns& columns,
                                        Visit visit) const {
    Element* firsts[kRowsPerLane];
    OARLOCK_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      const Side& query = rows_[row];
      int64_t place = query.origin + columns.first;
      if (query.origin == Side::kIrregular) {
        place = has_row(row) ? search(query.index, columns.first) : 0;
      }
      firsts[row] = of_pairs + place + Tiles::line_of(0);
    }
    for_each_item(dots, [&](Sum& dot, int tile, int item) {
      visit(dot, firsts[Tiles::own_row_of(item)][step_to(tile, item)], tile, item);
    });
  }

  /// Visits the tiles with their pairs, and those pairs' places in the bias.
  template <class PairsOf, class Visit>
  OARLOCK_DEVICE void for_each_tile(const Columns& columns, PairsOf pairs_of, Visit visit) const {
    OARLOCK_UNROLL
    for (int tile = 0; tile < Shape::kLines / kTile; ++tile) {
      const uint32_t pairs = pairs_of(tile);
      TilePlaces places;
      locate(columns, tile, pairs, places);
      visit(tile, pairs, places);
    }
  }

  OARLOCK_DEVICE void locate(const Columns& columns, int tile, uint32_t pairs,
                             TilePlaces& places) const {
    uint32_t irregular = 0;
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      const Side& column = column_of(columns, tile, item);
      const int64_t origin = (kRowsAreKeys ? column : row_of(item)).origin;
      irregular |= origin == Side::kIrregular ? 1U << item : 0;
      // Unsigned, or a missing key could make it overflow.
      places[item] = origin + static_cast<uint32_t>((kRowsAreKeys ? row_of(item) : column).index);
    }
    irregular &= pairs;
    OARLOCK_ROLLED
    for (int item = 0; irregular >> item != 0; ++item) {
      if (!has(irregular, item)) continue;
      // Registers cannot be indexed at run time.
      const int32_t row =
          Tiles::own_row_of(item) == 0 ? rows_[0].index : rows_[kRowsPerLane - 1].index;
      const int32_t column = column_of(columns, tile, item).index;
      const int64_t place = search(kRowsAreKeys ? column : row, kRowsAreKeys ? row : column);
      OARLOCK_UNROLL
      for (int own = 0; own < kItems; ++own) {
        if (own == item) places[own] = place;
      }
    }
  }

  [[nodiscard]] OARLOCK_DEVICE int64_t search(int32_t query, int32_t key) const {
    return search_place(job_.pattern, job_.line_of(head_, query), key);
  }

  const Job<T>& job_;
  const Head& head_;
  Side rows_[kRowsPerLane] = {};
};

}  // namespace oarlock::gpu::attention
