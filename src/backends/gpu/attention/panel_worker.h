// All that a warp does with 16 rows of a panel, but for the matrix products. Scores and weights
// never leave the registers.
#pragma once

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/panel_adjusting.h"
#include "backends/gpu/attention/softmax.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// A power of two for a row's gradients of scores, which keeps the largest so far just within
/// float16's range.
struct RangeScale {
  /// Gives the factor for what was summed under the old one.
  OARLOCK_DEVICE float fit(float largest) {
    if (!(largest * factor >= 0x1p15F)) return 1;
    const float old = factor;
    factor = 0x1p14F * inverse_power(largest);
    return factor * inverse_power(old);
  }

  /// Of the power of two at or below `value`.
  OARLOCK_DEVICE static float inverse_power(float value) {
    return quick_inverse(bits_as<float>(bits_as<uint32_t>(value) & 0x7f800000));
  }

  float factor = 0x1p64F;
};

/// One copy of one task.
struct Assignment {
  Head head;
  int64_t copy;
  int64_t first_partial;
  /// Its place in Job::spoiled.
  int64_t number;
};

template <class Shape>
class PanelWorker {
 public:
  using T = typename Shape::T;
  using Sum = SumOf<T>;
  using Tiles = typename Shape::Tiles;
  using Dots = Sum[Shape::kLines / kTile][Tiles::kItems];

  /// `rows` are the whole panel's, and `row_tile` says which 16 of them these are.
  OARLOCK_DEVICE PanelWorker(const Job<T>& job, const Assignment& assignment, const int32_t* rows,
                             int row_tile)
      : job_(job),
        assignment_(assignment),
        rows_(rows + int64_t{row_tile} * kTile),
        row_tile_(row_tile),
        adjuster_(job, assignment.head, rows_) {
    if constexpr (kPass == Pass::kQueries) {
      OARLOCK_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row) {
        const int32_t query = larger(index_of(row), 0);
        const Summary<Sum> own = job.summaries[job.place_of(assignment.head, query, job.queries)];
        summaries_[row] = Shape::kIsBinary ? in_base_two(own) : own;
      }
    }
  }

  /// Forward, turns the products of rows and columns into weights. Call `fade` before adding them.
  OARLOCK_DEVICE void weigh(Dots& dots, const Notes<Shape>& notes, bool is_masked) {
    Dots slopes;
    const Sum scale = to_scores(dots, slopes, notes, is_masked);
    raise_tops(dots, scale);
    for_each_item(dots, [&](Sum& score, int, int item) {
      RowSoftmax& softmax = softmax_[Tiles::own_row_of(item)];
      if constexpr (Shape::kIsBinary) {
        score = softmax.add(score, scale) * Tiles::kWeightScale;
      } else {
        score = softmax.add(score) * Tiles::kWeightScale;
      }
    });
    if constexpr (Shape::kAdjusts) {
      if (job_.adjustments.least_kept == 0) return;
      for_each_item(dots, [&](Sum& weight, int tile, int item) {
        if (!adjuster_.keeps(notes.sides, tile, item)) weight = 0;
      });
    }
  }

  /// Brings the sums so far to the scale of the last weights.
  OARLOCK_DEVICE void fade() {
    if (ballot(fades_[0] != 1 || fades_[kRowsPerLane - 1] != 1) == 0) return;
    for_each_item(sums[1],
                  [&](Sum& sum, int, int item) { sum *= fades_[Tiles::own_row_of(item)]; });
  }

  /// Backward, turns the first products into weights, and the second into the scores' gradients.
  OARLOCK_DEVICE void differentiate(Dots& dots, Dots& gradients, const Notes<Shape>& notes,
                                    bool is_masked) {
    const auto summary_of = [&](int tile, int item) {
      return kPass == Pass::kKeys ? notes.summaries[tile * kTile + Tiles::line_of(item)]
                                  : summaries_[Tiles::own_row_of(item)];
    };
    Dots slopes = {};
    const Sum scale = to_scores(dots, slopes, notes, is_masked);
    for_each_item(dots, [&](Sum& score, int tile, int item) {
      if constexpr (Shape::kIsBinary) {
        score = weight_in_base_two(score, scale, summary_of(tile, item));
      } else {
        score = weight_of(score, summary_of(tile, item));
      }
    });
    if (!Shape::kAdjusts || job_.adjustments.least_kept == 0) {
      for_each_item(gradients, [&](Sum& gradient, int tile, int item) {
        gradient = dots[tile][item] * (gradient - summary_of(tile, item).mean);
      });
    } else if constexpr (Shape::kAdjusts) {
      for_each_item(gradients, [&](Sum& gradient, int tile, int item) {
        const bool keeps = adjuster_.keeps(notes.sides, tile, item);
        const Sum gain = keeps ? job_.adjustments.gain : 0;
        gradient = dots[tile][item] * (gradient * gain - summary_of(tile, item).mean);
        if (!keeps) dots[tile][item] = 0;
      });
    }
    if constexpr (Shape::kAdjusts) {
      adjuster_.pass_back(gradients, slopes, notes.sides,
                          [&](int tile) { return pairs_of(notes, is_masked, tile); });
    }
    if constexpr (Tiles::kHasNarrowRange) {
      fit_range(gradients);
      for_each_item(dots, [](Sum& weight, int, int) { weight *= Tiles::kWeightScale; });
    }
  }

  /// Writes the sums, which start at `first_value` of a row, or else hands the task to the row
  /// path.
  OARLOCK_DEVICE void finish(int first_value = 0) {
    const Sum gain = (Shape::kAdjusts ? job_.adjustments.gain : 1) / Tiles::kWeightScale;
    uint32_t reasons = 0;
    OARLOCK_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      const int32_t index = index_of(row);
      const int64_t partial = assignment_.first_partial < 0
                                  ? -1
                                  : assignment_.first_partial + (row_tile_ * kTile + place_of(row));
      const RowWriter<T> writer(job_, assignment_.head, index, assignment_.copy, partial);
      bool is_finite = true;
      if constexpr (kPass == Pass::kForward) {
        softmax_[row].total = sum_lanes(softmax_[row].total, kMates, 4 * kMates);
        if constexpr (Shape::kIsBinary) {
          if (index >= 0 && softmax_[row].is_too_large()) reasons |= kHasHugeScores;
        }
        is_finite = write(writer, 1, row, first_value, softmax_[row].factor() * gain);
        if (index >= 0 && Tiles::column_of(0) == 0) writer.write_lse(Softmax<Sum>(softmax_[row]));
      } else {
        if (kPass == Pass::kKeys && job_.key_mask != nullptr) clear_if_hidden(row);
        Sum factor = job_.scale;
        if constexpr (Tiles::kHasNarrowRange)
          factor *= RangeScale::inverse_power(ranges_[row].factor);
        is_finite = write(writer, 0, row, first_value, factor);
        if (kPass == Pass::kKeys) is_finite &= write(writer, 1, row, first_value, gain);
      }
      if (index >= 0 && !is_finite) reasons |= kIsNotFinite;
    }
    if (reasons != 0) atomicOr(job_.spoiled + assignment_.number, reasons);
  }

  /// The first and second sums of job.h.
  Sum sums[2][Shape::kSumWidth / kTile][Tiles::kItems] = {};

 private:
  static constexpr Pass kPass = Shape::kPass;
  static constexpr int kItems = Tiles::kItems;
  static constexpr int kRowsPerLane = Tiles::kRowsPerLane;
  static constexpr int kMates = Tiles::kRowMateStep;
  /// A weight of 2^8 is harmless, unless it is scaled to the top of float16's range.
  using RowSoftmax =
      std::conditional_t<Shape::kIsBinary, BinarySoftmax<Tiles::kHasNarrowRange ? 0 : 8>,
                         Softmax<Sum>>;

  /// Of one of the lane's rows, among the 16.
  OARLOCK_DEVICE static int place_of(int row) { return Tiles::row_of(row * Tiles::kNeighbours); }
  [[nodiscard]] OARLOCK_DEVICE int32_t index_of(int row) const { return rows_[place_of(row)]; }

  [[nodiscard]] OARLOCK_DEVICE bool is_in_mask(const Notes<Shape>& notes, int tile,
                                               int item) const {
    return Tiles::has_item(notes.masks[row_tile_] + tile * kTile, item);
  }

  /// A bit for each of the tile's items that is a pair.
  [[nodiscard]] OARLOCK_DEVICE uint32_t pairs_of(const Notes<Shape>& notes, bool is_masked,
                                                 int tile) const {
    uint32_t pairs = 0;
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      pairs |= adjuster_.has_row(Tiles::own_row_of(item)) ? 1U << item : 0;
    }
    if (!is_masked) return pairs;
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      if (!is_in_mask(notes, tile, item)) pairs &= ~(1U << item);
    }
    return pairs;
  }

  /// In base two, the scores still lack a scale, which it gives.
  OARLOCK_DEVICE Sum to_scores(Dots& dots, Dots& slopes, const Notes<Shape>& notes,
                               bool is_masked) const {
    Sum factor = job_.scale;
    if constexpr (Shape::kAdjusts) {
      factor = adjuster_.adjust(dots, slopes, notes.sides,
                                [&](int tile) { return pairs_of(notes, is_masked, tile); });
    }
    if (!Shape::kIsBinary || (Shape::kAdjusts && job_.binary_scale == 0)) {
      for_each_item(dots, [&](Sum& dot, int, int) { dot *= factor; });
      factor = 1;
    }
    if (is_masked) {
      for_each_item(dots, [&](Sum& score, int tile, int item) {
        if (!is_in_mask(notes, tile, item)) score = -infinity<Sum>();
      });
    }
    return Shape::kAdjusts ? factor * kLog2E : job_.binary_scale;
  }

  /// A row's lanes share its top, and each has a part of its total.
  OARLOCK_DEVICE void raise_tops(Dots& scores, Sum scale) {
    // One for each item, so that the comparisons do not all wait for each other.
    Sum tops[kItems] = {};
    for_each_item(scores, [&](Sum score, int tile, int item) {
      tops[item] = tile == 0 ? score : std::fmax(tops[item], score);
    });
    OARLOCK_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      Sum top = -infinity<Sum>();
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        if (Tiles::own_row_of(item) == row) top = std::fmax(top, tops[item]);
      }
      top = highest_of_lanes(top, kMates, 4 * kMates);
      if constexpr (Shape::kIsBinary) {
        fades_[row] = softmax_[row].raise(top, scale);
      } else {
        fades_[row] = softmax_[row].raise(top);
      }
    }
  }

  OARLOCK_DEVICE void fit_range(Dots& gradients) {
    float largest[kRowsPerLane] = {};
    for_each_item(gradients, [&](float gradient, int, int item) {
      largest[Tiles::own_row_of(item)] =
          std::fmax(largest[Tiles::own_row_of(item)], fabsf(gradient));
    });
    OARLOCK_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      fades_[row] = ranges_[row].fit(highest_of_lanes(largest[row], kMates, 4 * kMates));
    }
    if (ballot(fades_[0] != 1 || fades_[kRowsPerLane - 1] != 1) != 0) {
      for_each_item(sums[0],
                    [&](float& sum, int, int item) { sum *= fades_[Tiles::own_row_of(item)]; });
    }
    for_each_item(gradients, [&](float& gradient, int, int item) {
      gradient *= ranges_[Tiles::own_row_of(item)].factor;
    });
  }

  OARLOCK_DEVICE void clear_if_hidden(int row) {
    const bool is_hidden = index_of(row) >= 0 && job_.hides(assignment_.head, index_of(row));
    OARLOCK_UNROLL
    for (auto& own : sums) {
      for_each_item(own, [&](Sum& sum, int, int item) {
        if (is_hidden && Tiles::own_row_of(item) == row) sum = 0;
      });
    }
  }

  /// Those that start below `width`, at `start_of(group)`.
  template <class Stored, int kGroups, int kSize, class StartOf>
  OARLOCK_DEVICE static void store_groups(const Sum (&groups)[kGroups][kSize], Stored* to,
                                          int width, bool are_aligned, StartOf start_of) {
    if (are_aligned) {
      OARLOCK_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (start_of(group) >= width) continue;
        *reinterpret_cast<Pack<Stored, kSize>*>(to + start_of(group)) =
            narrowed<Stored>(groups[group]);
      }
      return;
    }
    OARLOCK_UNROLL
    for (int place = 0; place < kGroups * kSize; ++place) {
      const int value = start_of(place / kSize) + place % kSize;
      if (value < width) to[value] = narrow<Stored>(groups[place / kSize][place % kSize]);
    }
  }

  /// Whether the lane's sums of that row are finite.
  OARLOCK_DEVICE bool write(const RowWriter<T>& writer, int which, int row, int first_value,
                            Sum factor) const {
    constexpr int kCount = Shape::kSumWidth / kTile * kItems / kRowsPerLane;
    constexpr int kGroups = kItems / kRowsPerLane / Tiles::kNeighbours;
    // The first item of each group of neighbours, through all the tiles.
    const auto item_of = [row](int group) {
      return (group % kGroups * kRowsPerLane + row) * Tiles::kNeighbours;
    };
    Sum own[kCount / Tiles::kNeighbours][Tiles::kNeighbours];
    Sum probes[Tiles::kNeighbours] = {};
    OARLOCK_UNROLL
    for (int place = 0; place < kCount; ++place) {
      const int group = place / Tiles::kNeighbours;
      const int mate = place % Tiles::kNeighbours;
      own[group][mate] = sums[which][group / kGroups][item_of(group) + mate] * factor;
      probes[mate] = multiply_add(own[group][mate], Sum{0}, probes[mate]);
    }
    const int width = index_of(row) < 0 ? 0 : job_.results[which].width - first_value;
    const auto store = [&](auto* to) {
      // Whole groups of neighbours are there or not, if they are aligned.
      const bool takes_groups =
          job_.results[which].width % Tiles::kNeighbours == 0 &&
          is_aligned(to, smaller<int>(sizeof(*to) * Tiles::kNeighbours, kPackBytes));
      const int own_first = Tiles::column_of(0);
      store_groups(
          own, to + first_value + own_first, width - own_first, takes_groups,
          [&](int group) { return group / kGroups * kTile + group % kGroups * (kTile / kGroups); });
    };
    // By a vote, so that the compiler knows the warp to stay together.
    if (Sum* unrounded = writer.unrounded(which); ballot(unrounded != nullptr) != 0) {
      store(unrounded);
    } else if (Tiles::kStoresPacks && writer.takes_packs(which)) {
      if constexpr (Tiles::kStoresPacks) {
        Tiles::store_packs(own, writer.finished(which) + first_value, width);
      }
    } else {
      store(writer.finished(which));
    }
    bool is_finite = true;
    OARLOCK_UNROLL
    for (const Sum probe : probes) {
      is_finite = is_finite && probe == 0;
    }
    return is_finite;
  }

  const Job<T>& job_;
  const Assignment& assignment_;
  const int32_t* rows_;
  int row_tile_;
  ChunkAdjuster<Shape> adjuster_;
  RowSoftmax softmax_[kRowsPerLane];
  Sum fades_[kRowsPerLane] = {};
  RangeScale ranges_[kRowsPerLane];
  Summary<Sum> summaries_[kRowsPerLane] = {};
};

}  // namespace oarlock::gpu::attention
