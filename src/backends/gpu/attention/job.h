// One pass over a plan, as its kernels see it.
//
// The three passes are one computation. Each row and each column has two vectors. The first ones'
// product is the pair's score, and backward the second ones' is its weight's gradient. A row sums
// its columns' first vectors by the scores' gradients, and their second ones by the weights.
//
//   pass       rows     columns   first sums   second sums
//   kForward   q        k, v                   out
//   kQueries   q, grad  k, v      dq
//   kKeys      k, v     q, grad   dk           dv
//
// So each result has one writer, and gets its terms in one order.
#pragma once

#include <cstdint>

#include "backends/gpu/attention/pairs.h"
#include "backends/gpu/packs.h"
#include "backends/gpu/threads.h"
#include "ops/attention/coarse_lse.h"
#include "ops/attention/dropout.h"
#include "ops/attention/positions.h"

namespace oarlock::gpu::attention {

using oarlock::attention::is_coarse;
using oarlock::attention::recount_explains;

enum class Pass { kForward, kQueries, kKeys };

struct Head {
  int64_t batch;
  int64_t index;
};

/// A [B, H, L, D] input, where `group` heads of q share each of its heads.
template <class T>
struct Matrices {
  [[nodiscard]] OARLOCK_DEVICE const T* start(Head head) const {
    auto own = static_cast<uint32_t>(head.index);
    if (group > 1) own /= static_cast<uint32_t>(group);
    return data + head.batch * batch_stride + own * head_stride;
  }

  /// Where heads are joined, a row of the job lies this many times `row_stride` from the start.
  [[nodiscard]] OARLOCK_DEVICE int32_t position_of(int32_t row) const {
    if (joining.rows == 0 || row < 0) return row;
    const auto own = static_cast<uint32_t>(row);
    return static_cast<int32_t>(own / joining.rows * joining.head_step +
                                own % joining.rows * joining.row_step);
  }

  /// In one instruction, if it is_packed. A row of -1 gives an address that must not be read.
  [[nodiscard]] OARLOCK_DEVICE const T* packed_row(const T* first_row, int32_t row) const {
    const uint32_t bytes = static_cast<uint32_t>(row_stride) * uint32_t{sizeof(T)};
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(first_row) +
                                      uint64_t{static_cast<uint32_t>(row)} * bytes);
  }

  const T* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride;
  int64_t column_stride;
  int32_t group;
  int32_t width;
  /// Whether each row is whole, aligned Packs, and the row's stride suits packed_row.
  bool is_packed;
  struct {
    /// Of each head that was joined, or 0.
    uint32_t rows;
    uint32_t head_step;
    uint32_t row_step;
  } joining;
};

template <class T>
bool suits_packed_row(int64_t row_stride) {
  return row_stride >= 0 && row_stride <= UINT32_MAX / int64_t{sizeof(T)};
}

/// Up to `count` values that are not a Pack in memory, and then zeros.
template <class T>
__device__ __noinline__ Pack<T> gather(const T* values, int64_t stride, int count) {
  return load_pack(values, count, stride);
}

/// Rows of sums, for each head of q.
template <class T>
struct Results {
  T* finished;
  /// In its place, where heads of q are still to be added up.
  SumOf<T>* unrounded;
  /// For tasks that have only some of a row's columns.
  SumOf<T>* partial;
  int32_t width;
};

/// What the backward pass needs to know of a query.
template <class Sum>
struct alignas(2 * sizeof(Sum)) Summary {
  /// +inf where no key has weight.
  Sum lse;
  /// Of the weights' gradients. NaN where lse is coarse, for the reason in summaries.h.
  Sum mean;
};

/// The same for the row path, with lse in two parts, so that it may be a recount.
template <class Sum>
struct Weighting {
  Sum top;
  Sum log_total;
  Sum mean;
};

/// A row's top score, and its total of exp(score - top), over some of its columns.
template <class Sum>
struct alignas(2 * sizeof(Sum)) Tally {
  Sum top;
  Sum total;
};

/// A table's first and last entries are repeated this many times.
inline constexpr int kTableMargin = 128;

/// A relative bias.
template <class Sum>
struct Table {
  [[nodiscard]] OARLOCK_ANYWHERE int64_t entries() const { return 2 * int64_t{middle} + 1; }
  [[nodiscard]] OARLOCK_DEVICE int32_t entry_of(int32_t query, int32_t key) const {
    return oarlock::attention::entry_for(queries[query], keys[key], middle);
  }
  [[nodiscard]] OARLOCK_DEVICE const Sum* of(Head head) const {
    return values + head.index * (entries() + 2 * int64_t{kTableMargin}) + kTableMargin;
  }

  /// For each head of q. Null for none.
  const Sum* values;
  oarlock::attention::Positions queries;
  oarlock::attention::Positions keys;
  int32_t middle;
};

/// The soft cap, the biases and dropout.
template <class T>
struct Adjustments {
  bool are_on;
  /// 0 for none.
  SumOf<T> softcap;
  /// For panels of 16-bit floats. A larger cap would change no score that they keep.
  float panel_softcap;
  float scale_over_softcap;
  /// With a row for each pair, and null data for none.
  Matrices<T> bias;
  Table<SumOf<T>> table;
  /// For each head of q, `pairs` gradients of scores. Null unless the bias's gradient is wanted.
  SumOf<T>* dscores;
  int64_t pairs;
  const uint64_t* seed;
  uint32_t least_kept;
  /// Kept weights stay at most 1, as float16 needs. This multiplies their sums.
  SumOf<T> gain;
};

// Why the row path must do a panel again.
inline constexpr uint32_t kIsNotFinite = 1;
inline constexpr uint32_t kHasHugeScores = 2;

template <class T>
struct Job {
  using Sum = SumOf<T>;

  /// Each task is done `copies` times, for the heads that share its head of the pattern.
  template <class Count>
  [[nodiscard]] OARLOCK_DEVICE Head head_of(int32_t pattern_head, Count copy) const {
    const auto sharing = static_cast<Count>(sharing_heads);
    const auto own = static_cast<uint32_t>(pattern_head);
    const uint32_t batch = pattern_heads > 1 ? own / pattern_heads : own;
    return {pattern_has_batch ? batch : copy / sharing,
            static_cast<int64_t>((own - batch * pattern_heads) * sharing + copy % sharing)};
  }

  [[nodiscard]] OARLOCK_ANYWHERE int widest() const {
    return larger(columns[0].width, columns[1].width);
  }

  /// Counted through all the heads of q.
  [[nodiscard]] OARLOCK_DEVICE int64_t place_of(Head head, int32_t index, int64_t length) const {
    return (head.batch * heads + head.index) * length + index;
  }

  /// Among the heads that have pairs of their own, through the batch.
  [[nodiscard]] OARLOCK_DEVICE int64_t pattern_head_of(Head head) const {
    return (pattern_has_batch ? head.batch * pattern_heads : 0) +
           (pattern_heads > 1 ? static_cast<uint32_t>(head.index) / sharing_heads : 0);
  }

  /// The query's row of the pattern, counted through all the pattern's heads.
  [[nodiscard]] OARLOCK_DEVICE int64_t line_of(Head head, int32_t query) const {
    return pattern_head_of(head) * queries + query;
  }

  [[nodiscard]] OARLOCK_DEVICE Task task_of(List<Task> tasks, int64_t place, int64_t copy) const {
    if (plan.has_tasks_for_each_item) place += copy / sharing_heads * tasks.size;
    return tasks[place];
  }

  /// Gives a query its own head and index again, if heads are joined.
  OARLOCK_DEVICE void unjoin(Head& head, int32_t& query) const {
    if (joined == 1) return;
    const uint32_t each = rows[0].joining.rows;
    head.index = head.index * joined + static_cast<uint32_t>(query) / each;
    query = static_cast<int32_t>(static_cast<uint32_t>(query) % each);
  }

  [[nodiscard]] OARLOCK_DEVICE Range range_of(Head head, int32_t query) const {
    unjoin(head, query);
    return ranges.of(head.batch, query);
  }

  /// Of the query at that place, whose summary is given.
  [[nodiscard]] OARLOCK_DEVICE Weighting<Sum> weighting_at(int64_t place,
                                                           Summary<Sum> summary) const {
    return is_coarse<T>(summary.lse) ? recounts[place]
                                     : Weighting<Sum>{summary.lse, 0, summary.mean};
  }

  [[nodiscard]] OARLOCK_DEVICE bool hides(Head head, int32_t key) const {
    return key_mask != nullptr && key_mask[head.batch * mask_stride + key] == 0;
  }

  PlanView plan;
  /// Only for a bias.
  Places pattern;
  Ranges ranges;
  Matrices<T> rows[2];
  Matrices<T> columns[2];
  Results<T> results[2];
  Sum* lse;
  Tally<Sum>* partial_tallies;
  Summary<Sum>* summaries;
  /// Only a query whose lse is coarse has its own written.
  Weighting<Sum>* recounts;
  const uint8_t* key_mask;
  /// For each copy of each panel's task, the reasons for the row path to do it again.
  uint32_t* spoiled;
  /// For blocks that take task after task: how many they have taken, after the first of each.
  uint32_t* taken_tasks;
  /// How many copies of a task such blocks take in a row.
  uint32_t bundle;
  int64_t mask_stride;
  int64_t batches;
  int64_t heads;
  int64_t queries;
  int64_t row_count;
  int64_t copies;
  uint32_t pattern_heads;
  /// The heads of q that share each of those.
  uint32_t sharing_heads;
  /// How many heads of q count as one, with all their queries.
  int32_t joined;
  /// For the row path, as team_bits_for gives them.
  int32_t team_bits;
  bool pattern_has_batch;
  bool has_indices;
  /// Whether the matrix unit may round weights and gradients to T.
  bool rounds;
  Sum scale;
  /// For BinarySoftmax, or 0 if the scale does not suit that.
  float binary_scale;
  Adjustments<T> adjustments;
};

/// A column of a task's list.
struct Listed {
  /// `place` counts from the first entry's first column.
  OARLOCK_DEVICE Listed(const PlanView& plan, int32_t place) : entry(place) {
    if (plan.entry_columns == 1) return;
    entry = static_cast<int32_t>(static_cast<uint32_t>(place) /
                                 static_cast<uint32_t>(plan.entry_columns));
    offset = place - entry * plan.entry_columns;
  }

  int32_t entry;
  int32_t offset = 0;
};

template <class T>
struct PanelKernel {
  void (*function)(Job<T>) = nullptr;
  int shared_bytes = 0;
  int threads = 0;
  int rows = 0;
  /// For blocks that take task after task: how many times they do each. For the others, 0.
  int goes = 0;
};

/// Where one row's results go.
template <class T>
class RowWriter {
 public:
  using Sum = SumOf<T>;

  /// `partial` is negative for finished results.
  OARLOCK_DEVICE RowWriter(const Job<T>& job, Head head, int32_t row, int64_t copy, int64_t partial)
      : job_(job),
        is_partial_(partial >= 0),
        place_(is_partial_ ? copy * job.plan.partials + partial
                           : job.place_of(head, row, job.row_count)) {}

  /// Neighbouring sums, from a multiple of their number on. Those past the row's end are left out.
  template <int kCount>
  OARLOCK_DEVICE void write(int which, int first, const Sum (&sums)[kCount]) const {
    const int count = job_.results[which].width - first;
    if (Sum* wide = unrounded(which); wide != nullptr) {
      store_pack(wide + first, count, narrowed<Sum>(sums));
    } else {
      store_pack(finished(which) + first, count, narrowed<T>(sums));
    }
  }

  /// Null where the results are finished ones.
  [[nodiscard]] OARLOCK_DEVICE Sum* unrounded(int which) const {
    const Results<T>& results = job_.results[which];
    Sum* all = is_partial_ ? results.partial : results.unrounded;
    return all == nullptr ? nullptr : all + place_ * results.width;
  }

  /// Whether finished rows are whole Packs.
  [[nodiscard]] OARLOCK_DEVICE bool takes_packs(int which) const {
    const Results<T>& results = job_.results[which];
    return results.width % Pack<T>::kCount == 0 && is_aligned(results.finished);
  }

  [[nodiscard]] OARLOCK_DEVICE T* finished(int which) const {
    return job_.results[which].finished + place_ * job_.results[which].width;
  }

  /// A piece keeps both parts of its lse, as their sum may be too coarse to weigh it by.
  template <class Softmax>
  OARLOCK_DEVICE void write_lse(const Softmax& softmax) const {
    if (is_partial_) {
      job_.partial_tallies[place_] = {softmax.top, softmax.total};
    } else {
      job_.lse[place_] = softmax.lse();
    }
  }

 private:
  const Job<T>& job_;
  bool is_partial_;
  int64_t place_;
};

}  // namespace oarlock::gpu::attention
