// The panel path: a block for 64 rows that share their columns, and a warp for each 16 of them.
// Scores and weights never leave the registers.
#pragma once

#include "backends/gpu/attention/adjusting.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/softmax.h"
#include "backends/gpu/attention/staging.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// A power of two for a row's gradients of scores, which keeps the largest so far just within
/// float16's range.
struct RangeScale {
  /// Gives the factor for what was summed under the old one.
  OARLOCK_DEVICE float fit(float largest) {
    if (!(largest * factor >= 0x1p15F)) return 1;
    constexpr uint32_t kExponentBits = 0x7f800000;
    const float old = factor;
    factor = 0x1p14F / bits_as<float>(bits_as<uint32_t>(largest) & kExponentBits);
    return factor / old;
  }

  float factor = 0x1p64F;
};

/// One warp's share of a task.
template <class T, Pass kPass, int kWidth, bool kAdjusts>
class PanelWorker {
 public:
  using Sum = SumOf<T>;
  using Memory = Staged<T, kPass, kWidth>;

  OARLOCK_DEVICE PanelWorker(const Job<T>& job, Head head, const int32_t* rows)
      : job_(job), head_(head), rows_(rows + first_row()) {
    if constexpr (kPass == Pass::kQueries) {
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; item += Tiles::kNeighbours) {
        const int32_t row = larger(rows_[Tiles::row_of(item)], 0);
        summaries_[Tiles::own_row_of(item)] = job.summaries[job.place_of(head, row, job.queries)];
      }
    }
  }

  OARLOCK_DEVICE void add(const Memory& memory, const typename Memory::Chunk& chunk,
                          bool is_masked) {
    if (rows_[0] < 0 || (is_masked && !has_any(chunk.masks[warp_index()]))) return;
    Dots scores = {};
    dot(0, memory, chunk, scores);
    for_each(scores, [&](Sum& score, int, int) { score *= job_.scale; });
    if constexpr (kAdjusts) {
      add_adjusted(memory, chunk, scores);
    } else {
      add_plain(memory, chunk, is_masked, scores);
    }
    if constexpr (kPass != Pass::kQueries) {
      for_each(scores, [](Sum& weight, int, int) { weight *= Tiles::kWeightScale; });
      Tiles::add(scores, chunk.lines[1], job_.columns[1].width, sums_[1]);
    }
  }

  /// Whether all that this lane wrote is finite.
  OARLOCK_DEVICE bool finish(int64_t copy, int64_t first_partial) {
    const Sum gain = (kAdjusts ? job_.adjustments.gain : 1) / Tiles::kWeightScale;
    Sum probe = 0;
    OARLOCK_UNROLL
    for (Softmax<Sum>& softmax : softmax_) {
      if (kPass == Pass::kForward) softmax.total = sum_lanes(softmax.total, kMates, 4 * kMates);
    }
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; item += Tiles::kNeighbours) {
      const int32_t row = rows_[Tiles::row_of(item)];
      if (row < 0) continue;
      const int64_t partial = first_partial + first_row() + Tiles::row_of(item);
      const RowWriter<T> writer(job_, head_, row, copy, first_partial < 0 ? -1 : partial);
      if constexpr (kPass == Pass::kForward) {
        const Softmax<Sum>& softmax = softmax_[Tiles::own_row_of(item)];
        write(writer, 1, item, softmax.factor() * gain, probe);
        if (Tiles::column_of(item) == 0) writer.write_lse(softmax);
      } else {
        const Sum keep = kPass == Pass::kKeys && job_.hides(head_, row) ? 0 : 1;
        Sum factor = keep * job_.scale;
        if constexpr (Tiles::kHasNarrowRange) factor /= ranges_[Tiles::own_row_of(item)].factor;
        write(writer, 0, item, factor, probe);
        if (kPass == Pass::kKeys) write(writer, 1, item, keep * gain, probe);
      }
    }
    return probe == 0;
  }

 private:
  using Tiles = TilesFor<T, Memory::kStride>;
  static constexpr int kItems = Tiles::kItems;
  static constexpr int kMates = Tiles::kRowMateStep;
  using Dots = Sum[Memory::kLines / kTile][kItems];

  OARLOCK_DEVICE static int first_row() { return warp_index() * kTile; }

  template <int kTiles, class Visit>
  OARLOCK_DEVICE static void for_each(Sum (&tiles)[kTiles][kItems], Visit visit) {
    OARLOCK_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        visit(tiles[tile][item], tile, item);
      }
    }
  }

  OARLOCK_DEVICE static bool has_any(const uint16_t* masks) {
    const int pair = lane_index() % (Memory::kLines / 2) * 2;
    return ballot((masks[pair] | masks[pair + 1]) != 0) != 0;
  }

  OARLOCK_DEVICE void dot(int which, const Memory& memory, const typename Memory::Chunk& chunk,
                          Dots& dots) const {
    const T* rows = &memory.rows[which][first_row() * Memory::kStride];
    Tiles::template dot<kWidth>(rows, chunk.lines[which], job_.columns[which].width, dots);
  }

  OARLOCK_DEVICE static bool is_in_mask(const typename Memory::Chunk& chunk, int tile, int item) {
    const int rows = chunk.masks[warp_index()][tile * kTile + Tiles::line_of(item)];
    return (rows >> Tiles::row_of(item) & 1) != 0;
  }

  OARLOCK_DEVICE Summary<Sum> summary_of(const typename Memory::Chunk& chunk, int tile,
                                         int item) const {
    return kPass == Pass::kKeys ? chunk.summaries[tile * kTile + Tiles::line_of(item)]
                                : summaries_[Tiles::own_row_of(item)];
  }

  // These two turn scores into weights and, backward, add to the first sums.

  OARLOCK_DEVICE void add_plain(const Memory& memory, const typename Memory::Chunk& chunk,
                                bool is_masked, Dots& scores) {
    if (is_masked) {
      for_each(scores, [&](Sum& score, int tile, int item) {
        if (!is_in_mask(chunk, tile, item)) score = -infinity<Sum>();
      });
    }
    if constexpr (kPass == Pass::kForward) {
      weigh(scores);
    } else {
      Dots gradients = {};
      dot(1, memory, chunk, gradients);
      for_each(scores, [&](Sum& score, int tile, int item) {
        differentiate(score, gradients[tile][item], summary_of(chunk, tile, item));
      });
      add_gradients(chunk, gradients);
    }
  }

  OARLOCK_DEVICE void add_adjusted(const Memory& memory, const typename Memory::Chunk& chunk,
                                   Dots& scores) {
    const Adjuster<T, kPass> adjuster(job_, head_);
    // Sets the scores of pairs that do not exist to `absent`, and visits the others.
    const auto for_each_pair = [&](Sum absent, auto visit) {
      for_each(scores, [&](Sum& score, int tile, int item) {
        const int32_t row = rows_[Tiles::row_of(item)];
        if (row >= 0 && is_in_mask(chunk, tile, item)) {
          visit(score, tile, item, row, chunk.columns[tile * kTile + Tiles::line_of(item)]);
        } else {
          score = absent;
        }
      });
    };
    if constexpr (kPass == Pass::kForward) {
      for_each_pair(-infinity<Sum>(), [&](Sum& score, int, int, int32_t row, int32_t column) {
        score = adjuster.adjusted(score, row, column);
      });
      weigh(scores);
      if (job_.adjustments.least_kept == 0) return;
      for_each_pair(0, [&](Sum& weight, int, int, int32_t row, int32_t column) {
        if (adjuster.drops(row, column)) weight *= 0;
      });
    } else {
      Dots dweights = {};
      Dots gradients = {};
      dot(1, memory, chunk, dweights);
      for_each_pair(0, [&](Sum& score, int tile, int item, int32_t row, int32_t column) {
        Sum& gradient = gradients[tile][item] = dweights[tile][item];
        adjuster.differentiate(score, gradient, summary_of(chunk, tile, item), row, column, true);
      });
      add_gradients(chunk, gradients);
    }
  }

  OARLOCK_DEVICE void add_gradients(const typename Memory::Chunk& chunk, Dots& gradients) {
    if constexpr (Tiles::kHasNarrowRange) fit_range(gradients);
    Tiles::add(gradients, chunk.lines[0], job_.columns[0].width, sums_[0]);
  }

  OARLOCK_DEVICE void fit_range(Dots& gradients) {
    float largest[Tiles::kRowsPerLane] = {};
    for_each(gradients, [&](float gradient, int, int item) {
      largest[Tiles::own_row_of(item)] =
          std::fmax(largest[Tiles::own_row_of(item)], fabsf(gradient));
    });
    OARLOCK_UNROLL
    for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
      const float fade = ranges_[row].fit(highest_of_lanes(largest[row], kMates, 4 * kMates));
      if (fade == 1) continue;
      for_each(sums_[0], [&](float& sum, int, int item) {
        if (Tiles::own_row_of(item) == row) sum *= fade;
      });
    }
    for_each(gradients, [&](float& gradient, int, int item) {
      gradient *= ranges_[Tiles::own_row_of(item)].factor;
    });
  }

  /// Turns scores into weights. A row's lanes share its top, and each has a part of its total.
  OARLOCK_DEVICE void weigh(Dots& scores) {
    Sum tops[Tiles::kRowsPerLane];
    Sum fades[Tiles::kRowsPerLane];
    OARLOCK_UNROLL
    for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
      tops[row] = softmax_[row].top;
    }
    for_each(scores, [&](Sum score, int, int item) {
      tops[Tiles::own_row_of(item)] = std::fmax(tops[Tiles::own_row_of(item)], score);
    });
    OARLOCK_UNROLL
    for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
      fades[row] = softmax_[row].raise(highest_of_lanes(tops[row], kMates, 4 * kMates));
    }
    for_each(sums_[1], [&](Sum& sum, int, int item) { sum *= fades[Tiles::own_row_of(item)]; });
    for_each(scores, [&](Sum& score, int, int item) {
      score = softmax_[Tiles::own_row_of(item)].add(score);
    });
  }

  /// `probe` becomes NaN if a sum is not finite.
  OARLOCK_DEVICE void write(const RowWriter<T>& writer, int which, int first_item, Sum factor,
                            Sum& probe) const {
    OARLOCK_UNROLL
    for (int tile = 0; tile < kWidth / kTile; ++tile) {
      Sum sums[Tiles::kNeighbours];
      OARLOCK_UNROLL
      for (int item = 0; item < Tiles::kNeighbours; ++item) {
        sums[item] = sums_[which][tile][first_item + item] * factor;
        probe = multiply_add(sums[item], Sum{0}, probe);
      }
      writer.write(which, tile * kTile + Tiles::column_of(first_item), sums);
    }
  }

  const Job<T>& job_;
  Head head_;
  const int32_t* rows_;
  Softmax<Sum> softmax_[Tiles::kRowsPerLane];
  RangeScale ranges_[Tiles::kRowsPerLane];
  Summary<Sum> summaries_[Tiles::kRowsPerLane];
  Sum sums_[2][kWidth / kTile][kItems] = {};
};

template <class T, Pass kPass, int kWidth, bool kAdjusts>
__global__ void __launch_bounds__(kPanelWarps* kWarp) attend_panels(const Job<T> job) {
  using Memory = Staged<T, kPass, kWidth>;
  Memory& memory = *shared_memory<Memory>();
  const int64_t tasks = job.plan.panel_tasks.size;
  for (const int64_t work : items_of_block(tasks * job.copies)) {
    const int64_t copy = work / tasks;
    const Task task = job.plan.panel_tasks[work - copy * tasks];
    const Head head = job.head_of(task.head, copy);
    const int32_t* rows = &job.plan.panel_rows[task.owner * kPanelRows];
    const auto row_at = [&](int line) {
      const int32_t row = rows[line];
      return kPass == Pass::kKeys && row >= 0 && job.hides(head, row) ? -1 : row;
    };
    const LineCopier<T, kPanelRows, kWidth> copier(row_at);
    OARLOCK_UNROLL
    for (int which = 0; which < (kPass == Pass::kForward ? 1 : 2); ++which) {
      copier.start(job.rows[which], head, memory.rows[which]);
    }

    ChunkStager<T, kPass, kWidth, kAdjusts> stager(job, task, head);
    PanelWorker<T, kPass, kWidth, kAdjusts> worker(job, head, rows);
    // With two stages, a chunk is copied while the one before it is worked on.
    constexpr int kAhead = Memory::kStages - 1;
    for (int chunk = -kAhead; chunk < stager.chunks(); ++chunk) {
      if (kAhead > 0 && chunk >= 0) finish_copies();
      if (chunk + kAhead > 0) __syncthreads();
      if (const int next = chunk + kAhead; next < stager.chunks()) {
        stager.start(next, memory.chunks[next % Memory::kStages]);
      }
      if (kAhead == 0) __syncthreads();
      if (chunk < 0) continue;
      worker.add(memory, memory.chunks[chunk % Memory::kStages], stager.is_masked(chunk));
    }
    const bool is_spoiled = __syncthreads_or(worker.finish(copy, task.first_partial) ? 0 : 1) != 0;
    if (thread_index() == 0) job.spoiled[work] = is_spoiled ? 1 : 0;
  }
}

}  // namespace oarlock::gpu::attention
