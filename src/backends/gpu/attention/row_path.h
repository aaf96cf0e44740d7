// The row path, for scattered columns, and for any width or value.
//
// A team of lanes takes a row, each lane a slice of its vectors. So a warp takes several rows of a
// narrow head, and goes on until the longest is done.
#pragma once

#include "backends/gpu/attention/adjusting.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/redone_panels.h"
#include "backends/gpu/attention/slices.h"
#include "backends/gpu/attention/softmax.h"

namespace oarlock::gpu::attention {

/// A wider head's sums are made in several goes, each of which works out the scores.
inline constexpr int kWarpWidth = kMaxTeam * kSliceItems;
inline constexpr int kRowThreads = 128;
/// For a panel that must be done again. They are few, since nearly all find nothing to do.
inline constexpr int kRedoingWarps = 4;

/// One row's share of a task: its own, or a panel's that is done again.
struct RowShare {
  Task task;
  const int32_t* listed;
  /// Those of `listed`, or null, and this row's bit in them.
  const uint64_t* masks;
  int bit;
  /// -1 for a team that has nothing to do.
  int32_t row;
};

/// A lean one takes only packed vectors of up to kWarpWidth, and lists of single columns, with no
/// ranges and no adjustments, in half the registers.
template <class T, Pass kPass, bool kIsLean>
class RowWorker {
 public:
  using Sum = SumOf<T>;

  /// It makes the sums from `first_item` on.
  OARLOCK_DEVICE RowWorker(const Job<T>& job, Head head, const RowShare& share, int first_item)
      : job_(job),
        head_(head),
        share_(share),
        team_(1 << job.team_bits),
        own_item_(first_item + (lane_index() & (team_ - 1)) * kSliceItems),
        starts_{job.columns[0].start(head), job.columns[1].start(head)},
        first_query_(job.place_of(head, 0, job.queries)) {
    OARLOCK_UNROLL
    for (int which = 0; which < kProducts; ++which) {
      own_[which].template load<kIsLean>(job.rows[which], job.rows[which].start(head),
                                         position_of_row(which), own_item_);
    }
    if (kPass == Pass::kQueries && share.row >= 0) {
      const int64_t place = first_query_ + share.row;
      weighting_ = job.weighting_at(place, job.summaries[place]);
    }
  }

  /// The whole warp must call it.
  OARLOCK_DEVICE void add_columns() {
    const Task& task = share_.task;
    const bool is_idle = share_.row < 0 || (kPass == Pass::kKeys && job_.hides(head_, share_.row));
    // A stretch has whole batches. These count from the start of the list.
    int place = is_idle ? 0 : task.listed - task.columns;
    const int end = is_idle ? 0 : task.listed;
    int64_t next_stretch = task.first_stretch;
    Stretch stretch{0, 0, 0};
    OARLOCK_ROLLED
    for (; ballot(place < end) != 0; place += kBatch) {
      int32_t columns[kBatch];
      if (place < 0 && stretch.count == 0) stretch = job_.plan.stretches[next_stretch++];
      OARLOCK_UNROLL
      for (int item = 0; item < kBatch; ++item) {
        columns[item] = place < 0 ? stretch.start + item * stretch.step : -1;
        if (place >= 0 && place + item < end) columns[item] = listed_at(place + item);
      }
      if (place < 0 && (stretch.count -= kBatch) > 0) stretch.start += kBatch * stretch.step;
      if (kPass != Pass::kKeys && job_.key_mask != nullptr) {
        OARLOCK_UNROLL
        for (int32_t& column : columns) {
          if (column >= 0 && job_.hides(head_, column)) column = -1;
        }
      }
      if (!kIsLean && job_.ranges.data != nullptr && columns[0] >= 0) {
        const Range range = job_.range_of(head_, kPass == Pass::kKeys ? columns[0] : share_.row);
        if (!range.holds(kPass == Pass::kKeys ? share_.row : columns[0])) columns[0] = -1;
      }
      if (kIsLean || ballot(columns[0] >= 0) != 0) add_batch(columns);
    }
  }

  OARLOCK_DEVICE void finish(int64_t copy) {
    if (share_.row < 0) return;
    const int64_t partial = share_.task.first_partial;
    const RowWriter<T> writer(job_, head_, share_.row, copy,
                              partial < 0 ? -1 : partial + share_.bit);
    const Sum gain = adjusts() ? job_.adjustments.gain : 1;
    if constexpr (kPass == Pass::kForward) {
      write(writer, 1, softmax_.factor() * gain);
      if (own_item_ == 0) writer.write_lse(softmax_);
    } else {
      write(writer, 0, job_.scale);
      if (kPass == Pass::kKeys) write(writer, 1, gain);
    }
  }

 private:
  static constexpr int kProducts = kPass == Pass::kForward ? 1 : 2;
  /// The columns whose loads a team has under way at once, as the registers allow.
  static constexpr int kBatch =
      kIsLean ? smaller<int>(8 / sizeof(T), kPass == Pass::kKeys ? 2 : 4) : 1;

  [[nodiscard]] OARLOCK_DEVICE bool adjusts() const { return !kIsLean && job_.adjustments.are_on; }
  [[nodiscard]] OARLOCK_DEVICE Adjuster<T, kPass> adjuster() const { return {job_, head_}; }

  [[nodiscard]] OARLOCK_DEVICE int32_t position_of_row(int which) const {
    return kPass == Pass::kKeys ? share_.row : job_.rows[which].position_of(share_.row);
  }

  [[nodiscard]] OARLOCK_DEVICE int32_t listed_at(int place) const {
    if (kIsLean) return share_.listed[place];
    const Listed own(job_.plan, share_.task.skipped + place);
    if (share_.masks != nullptr) {
      const int64_t word = (int64_t{own.entry} * job_.plan.panel_height + share_.bit) / kMaskRows;
      if ((share_.masks[word] >> share_.bit % kMaskRows & 1) == 0) return -1;
    }
    return share_.listed[own.entry] + own.offset;
  }

  OARLOCK_DEVICE void add_batch(const int32_t (&columns)[kBatch]) {
    Slice<T> slices[2][kBatch];
    Summary<Sum> summaries[kBatch] = {};
    OARLOCK_UNROLL
    for (int item = 0; item < kBatch; ++item) {
      OARLOCK_UNROLL
      for (int which = 0; which < 2; ++which) {
        slices[which][item].template load<kIsLean>(job_.columns[which], starts_[which],
                                                   columns[item], own_item_);
      }
      if (kPass == Pass::kKeys && columns[item] >= 0) {
        summaries[item] = job_.summaries[first_query_ + columns[item]];
      }
    }
    // The scores, and backward the weights' gradients after them.
    Sum dots[kProducts * kBatch];
    OARLOCK_UNROLL
    for (int place = 0; place < kProducts * kBatch; ++place) {
      const int which = place / kBatch;
      dots[place] = own_[which].dot(slices[which][place % kBatch]);
      if (!kIsLean && job_.widest() > kWarpWidth) {
        dots[place] =
            share_of_dot(job_.rows[which], job_.rows[which].start(head_), position_of_row(which),
                         job_.columns[which], starts_[which], columns[0], team_);
      }
    }
    sum_in_teams(dots, team_);
    OARLOCK_UNROLL
    for (int item = 0; item < kBatch; ++item) {
      dots[item] = columns[item] < 0 ? -infinity<Sum>() : dots[item] * job_.scale;
    }
    if constexpr (kPass == Pass::kForward) {
      add_values(columns, dots, slices[1]);
    } else {
      OARLOCK_UNROLL
      for (int item = 0; item < kBatch; ++item) {
        if (columns[item] < 0) continue;
        Sum& gradient = dots[kBatch + item];
        if (kPass == Pass::kKeys) {
          weighting_ = job_.weighting_at(first_query_ + columns[item], summaries[item]);
        }
        if (adjusts()) {
          adjuster().differentiate(dots[item], gradient, weighting_, share_.row, columns[item],
                                   /*writes=*/own_item_ == 0);
        } else {
          differentiate(dots[item], gradient, weighting_);
        }
        slices[0][item].add_to(sums_[0], gradient);
        if (kPass == Pass::kKeys) slices[1][item].add_to(sums_[1], dots[item]);
      }
    }
  }

  OARLOCK_DEVICE void add_values(const int32_t (&columns)[kBatch], Sum (&scores)[kBatch],
                                 const Slice<T> (&values)[kBatch]) {
    // Only a lean worker has more than one column at a time.
    const bool is_adjusted = adjusts() && columns[0] >= 0;
    if (is_adjusted) scores[0] = adjuster().adjusted(scores[0], share_.row, columns[0]);
    Sum top = scores[0];
    OARLOCK_UNROLL
    for (const Sum score : scores) {
      top = std::fmax(top, score);
    }
    const Sum fade = softmax_.raise(top);
    OARLOCK_UNROLL
    for (Sum& sum : sums_[1]) {
      sum *= fade;
    }
    OARLOCK_UNROLL
    for (int item = 0; item < kBatch; ++item) {
      Sum weight = softmax_.add(scores[item]);
      if (is_adjusted && adjuster().drops(share_.row, columns[0])) weight *= 0;
      values[item].add_to(sums_[1], weight);
    }
  }

  OARLOCK_DEVICE void write(const RowWriter<T>& writer, int which, Sum factor) {
    OARLOCK_UNROLL
    for (Sum& sum : sums_[which]) {
      sum *= factor;
    }
    writer.write(which, own_item_, sums_[which]);
  }

  const Job<T>& job_;
  Head head_;
  const RowShare& share_;
  int team_;
  int own_item_;
  const T* starts_[2];
  int64_t first_query_;
  Slice<T> own_[kProducts];
  Weighting<Sum> weighting_{};
  Softmax<Sum> softmax_;
  Sum sums_[2][kSliceItems] = {};
};

/// For each copy.
template <class T>
OARLOCK_ANYWHERE int64_t warps_for_rows(const Job<T>& job, int warp) {
  return ceil_div(job.plan.row_tasks.size << job.team_bits, warp);
}

/// For this lane's team, of the rows' tasks that make up a warp's item.
template <class T>
OARLOCK_DEVICE RowShare share_of_rows(const Job<T>& job, int64_t item, int64_t copy) {
  const PlanView& plan = job.plan;
  const int64_t own = (item * kWarp + lane_index()) >> job.team_bits;
  const Task task = job.task_of(plan.row_tasks, smaller(own, plan.row_tasks.size - 1), copy);
  return {task, plan.row_columns.data + task.first_listed, nullptr, 0,
          own < plan.row_tasks.size ? static_cast<int32_t>(task.owner) : -1};
}

template <class T, Pass kPass>
__global__ void __launch_bounds__(kRowThreads, kIsHalf<T>&& kPass == Pass::kForward ? 5 : 4)
    attend_packed_rows(const Job<T> job) {
  const int64_t items = warps_for_rows(job, kWarp);
  for (const int64_t work : items_of_warp(items * job.copies)) {
    const int64_t copy = work / items;
    const RowShare share = share_of_rows(job, work - copy * items, copy);
    RowWorker<T, kPass, true> worker(job, job.head_of(share.task.head, copy), share, 0);
    worker.add_columns();
    worker.finish(copy);
  }
}

/// For each copy, what the warps take: the rows' tasks, and then the panels' again.
template <class T>
OARLOCK_ANYWHERE int64_t row_items_of(const Job<T>& job, int warp) {
  return warps_for_rows(job, warp) + job.plan.panel_tasks.size * kRedoingWarps;
}

/// A weight of zero does not keep a NaN out of a panel's products, so this also does again the
/// panels that came out with one.
template <class T, Pass kPass>
__global__ void __launch_bounds__(kRowThreads) attend_rows(const Job<T> job) {
  const PlanView& plan = job.plan;
  const int teams = kWarp >> job.team_bits;
  const int64_t items = row_items_of(job, kWarp);
  for (const int64_t work : items_of_warp(items * job.copies)) {
    const int64_t copy = work / items;
    const int64_t redone = work - copy * items - warps_for_rows(job, kWarp);
    const bool is_panel = redone >= 0;
    const int part = is_panel ? static_cast<int>(redone % kRedoingWarps) : 0;
    RowShare share{};
    if (is_panel) {
      const uint32_t reasons = job.spoiled[copy * plan.panel_tasks.size + redone / kRedoingWarps];
      if (reasons == 0) continue;
      const Task& task = share.task = job.task_of(plan.panel_tasks, redone / kRedoingWarps, copy);
      share.listed = plan.panel_columns.data + task.first_listed;
      if (plan.masks.data != nullptr) {
        share.masks = plan.masks.data + task.first_listed * (plan.panel_height / kMaskRows);
      }
      if (part == 0) count_redone_panel<kPass>(job, task, job.head_of(task.head, copy), reasons);
    } else {
      share = share_of_rows(job, work - copy * items, copy);
    }
    for (int first_bit = part * teams; first_bit < (is_panel ? plan.panel_height : 1);
         first_bit += kRedoingWarps * teams) {
      if (is_panel) {
        share.bit = first_bit + (lane_index() >> job.team_bits);
        share.row = plan.panel_rows[share.task.owner * plan.panel_height + share.bit];
      }
      for (int first = 0; first == 0 || first < job.widest(); first += kWarpWidth) {
        RowWorker<T, kPass, false> worker(job, job.head_of(share.task.head, copy), share, first);
        worker.add_columns();
        worker.finish(copy);
      }
    }
  }
}

}  // namespace oarlock::gpu::attention
