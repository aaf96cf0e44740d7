// The forward pass, and the recount that the backward pass takes from it.
#include <algorithm>
#include <array>
#include <memory>

#include "backends/cpu/adding.h"
#include "backends/cpu/attention/adjustments.h"
#include "backends/cpu/attention/block_path.h"
#include "backends/cpu/attention/key_feed.h"
#include "backends/cpu/attention/recount.h"
#include "backends/cpu/attention/scores.h"
#include "backends/cpu/attention/softmax.h"
#include "base/parallel.h"

OARLOCK_BEGIN_TARGET
namespace {

// Neighbouring pieces share keys, and a thread that knows its next piece can prefetch for it.
constexpr int64_t kPiecesInARow = 16;

/// Rows part way through softmax: each output is its sums divided by its total.
template <class T>
struct RunningRows {
  RunningRows(int64_t rows, int width) : tops(rows), totals(rows), sums(rows, width) {}

  void copy(int64_t first, int count, RunningRows& to, int64_t to_first) const {
    std::copy_n(&tops[first], count, &to.tops[to_first]);
    std::copy_n(&totals[first], count, &to.totals[to_first]);
    std::copy(sums[first], sums[first + count], to.sums[to_first]);
  }

  /// Takes into `row` the keys that another row has seen.
  void merge(int64_t row, int64_t other) {
    const Vec<T> top = max(splat(tops[row]), splat(tops[other]));
    const Vec<T> own_share = exp_nonpositive(tops[row] - top);
    const Vec<T> other_share = exp_nonpositive(tops[other] - top);
    tops[row] = top[0];
    totals[row] = totals[row] * own_share[0] + totals[other] * other_share[0];
    for (int column = 0; column < sums.stride(); column += kLanes<T>) {
      store(sums[row] + column, multiply_add(load(sums[row] + column), own_share,
                                             load(sums[other] + column) * other_share));
    }
  }

  Buffer<T> tops;
  Buffer<T> totals;
  PaddedRows<T> sums;
};

template <class Storage, class T>
void write_outputs(const attention::ForwardProblem<Storage>& problem, const Place& place,
                   const RunningRows<T>& running, int64_t first) {
  const int rows = place.group->size();
  for (int done = 0; done < rows; done += kLanes<T>) {
    const int count = std::min(kLanes<T>, rows - done);
    const auto read = [&](const Buffer<T>& values) {
      return count == kLanes<T> ? load(&values[first + done])
                                : load_first(&values[first + done], count);
    };
    const Vec<T> total = read(running.totals);
    const Vec<T> factor = total == 0 ? total : 1 / total;
    const Vec<T> lse = read(running.tops) + (total == 0 ? splat(-kInfinity<T>) : log_normal(total));
    for (int row = done; row < done + count; ++row) {
      write_row(running.sums[first + row], problem.value_size, T{factor[row - done]},
                place.row_in(problem.out, row));
      *place.row_in(problem.lse, row) = lse[row - done];
    }
  }
}

/// One thread's scratch, and the walk over a group.
template <class Storage>
class ForwardWorker {
 public:
  using T = SumOf<Storage>;

  /// `out` is only prefetched, and may be null.
  ForwardWorker(const attention::Inputs<Storage>& problem, const Schedule& schedule,
                const KeyTables<Storage>& tables, const attention::Heads<Storage>* out,
                MakeProducts<Storage> make)
      : problem_(problem),
        out_(out),
        products_(products_for<Direction::kForward>(schedule.product_sizes(problem), make)),
        feed_(problem, tables, *products_),
        scale_(problem.scale),
        adjustments_(adjustments_for<Storage>(problem, problem.bias)),
        queries_(kMaxGroupRows, problem.head_size),
        running_(kMaxGroupRows, problem.value_size),
        sum_columns_(running_.sums.stride() * kPanelRows<T>),
        scores_(std::max<int64_t>(KeyChunk::kCapacity * kPanelRows<T>, 2 * kPairValues)) {}

  /// Runs the group's rows over its keys. The result is valid until the next call.
  OARLOCK_NOINLINE const RunningRows<T>& attend(const Place& place, const Place& next) {
    place_ = place;
    feed_.start(place, next);
    if (out_ != nullptr) feed_.expect_rows(place, *out_, problem_.value_size);
    feed_.expect_rows(next, problem_.q, problem_.head_size);
    start_rows();
    if (adjustments_) adjustments_->start(place);
    int cleared = 0;
    for_each_panel<T>(*place.group, [&](int first_row, std::span<const Band> bands) {
      running_.sums.clear(cleared, first_row - cleared);
      attend_panel(first_row, bands);
      cleared = first_row + kPanelRows<T>;
    });
    running_.sums.clear(cleared, std::max(place.group->size() - cleared, 0));
    attend_rows();
    return running_;
  }

 private:
  OARLOCK_NOINLINE void start_rows() {
    const int rows = place_.group->size();
    const int padded = round_up(rows, kPanelRows<T>);
    for (int row = 0; row < rows; ++row) {
      read_row(place_.row_in(problem_.q, row), problem_.q.column_stride, problem_.head_size,
               scale_.query_factor, queries_[row]);
    }
    if (!place_.group->bands.empty()) queries_.clear(rows, padded - rows);
    std::fill_n(running_.tops.data(), padded, kNoTop<T>);
    std::fill_n(running_.totals.data(), padded, T{0});
  }

  void attend_panel(int first_row, std::span<const Band> bands) {
    products_->take_rows(kKeys, queries_[first_row]);
    attend_bands(first_row, bands, /*uses_masks=*/false);
    // A weight of zero does not keep out a value that is NaN or infinite, but a mask does.
    if (!sums_are_finite()) attend_bands(first_row, bands, /*uses_masks=*/true);
    products_->read_sums(sum_columns_.data(), running_.sums.stride(), running_.sums[first_row]);
  }

  void attend_bands(int first_row, std::span<const Band> bands, bool uses_masks) {
    std::fill_n(sum_columns_.data(), running_.sums.stride() * kPanelRows<T>, T{0});
    std::fill_n(&running_.tops[first_row], kPanelRows<T>, kNoTop<T>);
    std::fill_n(&running_.totals[first_row], kPanelRows<T>, T{0});
    for (const Band& band : bands) {
      attend_band(band, uses_masks);
    }
  }

  void attend_band(const Band& band, bool uses_masks) {
    T* scores = scores_.data();
    feed_.for_each_chunk(band, [&](const KeyChunk& chunk) {
      products_->dot(kKeys, scale_.dot_factor, scores);
      const ChunkPairs<T> pairs{band, chunk};
      if (adjustments_) adjustments_->change_scores(pairs, scores, /*keeps_slopes=*/false);
      products_->absorb(scores, &running_.tops[band.first_row], &running_.totals[band.first_row]);
      if (adjustments_) adjustments_->drop(pairs, scores);
      products_->add_to_panel(kValues, scores, uses_masks, sum_columns_.data());
    });
  }

  [[nodiscard]] bool sums_are_finite() const {
    Vec<T> probe{};
    for (int64_t column = 0; column < running_.sums.stride(); ++column) {
      const T* line = &sum_columns_[column * kPanelRows<T>];
      probe += nan_unless_finite(load(line) + load(line + kLanes<T>));
    }
    return !any_nonzero(probe);
  }

  void attend_rows() {
    T* scores = scores_.data();
    T* weights = scores + kPairValues;
    feed_.for_each_batch([&](const LoadedBatch<Storage>& batch) {
      for_each_slice(batch.list, /*pairs=*/24, [&](const Slice& slice) {
        dot_slice(slice, batch.keys, batch.values, queries_, problem_.head_size, scale_.dot_factor,
                  scores);
        const SlicePairs<T> pairs{batch.list, slice.all()};
        if (adjustments_) adjustments_->change_scores(pairs, scores, /*keeps_slopes=*/false);
        absorb_pairs(slice.all(), scores, weights, running_.tops.data(), running_.totals.data(),
                     keep_.data());
        if (adjustments_) adjustments_->drop(pairs, weights);
        add_slice(slice, weights, batch.values, keep_.data(), running_.sums, problem_.value_size,
                  batch.upcoming);
      });
    });
  }

  const attention::Inputs<Storage>& problem_;
  const attention::Heads<Storage>* out_;
  std::unique_ptr<PanelProducts<Storage>> products_;
  KeyFeed<Storage> feed_;
  const Scale<T> scale_;
  std::unique_ptr<Adjustments<Storage>> adjustments_;
  Place place_;
  PaddedRows<T> queries_;
  RunningRows<T> running_;
  Buffer<T> sum_columns_;
  Buffer<T> scores_;
  std::array<T, PairBatch::kMaxSegments> keep_;
};

/// Calls finish(place, rows, the group's first among them) for each group that is_wanted(place).
template <class Storage, class IsWanted, class Finish>
void attend_groups(const attention::Inputs<Storage>& problem, const Schedule& schedule,
                   const attention::Heads<Storage>* out, MakeProducts<Storage> make,
                   const IsWanted& is_wanted, const Finish& finish) {
  using T = SumOf<Storage>;
  const std::span<const Bundle> bundles = schedule.bundles();
  const int threads = schedule.threads(2);
  RunningRows<T> partial(schedule.partial_rows(), problem.value_size);

  KeyTables<Storage> tables(problem, schedule, threads, /*whole_heads=*/false);
  tables.for_each_wave([&](Interval heads) {
    const Interval pieces = schedule.pieces_of(heads);
    // A thread that has copied a head should stay on it. Heads that differ are dealt out finely.
    int64_t in_a_row = schedule.heads_differ() ? kPiecesInARow / 4 : kPiecesInARow;
    if (tables.copy() == KeyTables<Storage>::Copy::kPerThread)
      in_a_row = pieces.size() / heads.size();
    parallel_workers(pieces.size(), threads, [&](TaskQueue& queue) {
      const auto worker =
          std::make_unique<ForwardWorker<Storage>>(problem, schedule, tables, out, make);
      while (queue.take(in_a_row)) {
        const auto [place, piece] = schedule.piece_at(pieces.first + queue.task());
        if (!is_wanted(place)) continue;
        const Place next =
            queue.holds_next() ? schedule.piece_at(pieces.first + queue.task() + 1).first : Place{};
        const RunningRows<T>& running = worker->attend(place, next);
        if (piece.partial_row < 0) {
          finish(place, running, 0);
        } else {
          running.copy(0, place.group->size(), partial,
                       place.bundle->first_partial_row + piece.partial_row);
        }
      }
    });
  });

  if (schedule.partial_rows() == 0) return;
  const double merge_cycles = static_cast<double>(schedule.partial_rows()) * problem.value_size;
  parallel_for(std::ssize(bundles), threads_for(merge_cycles), [&](int64_t index) {
    const Bundle& bundle = bundles[index];
    for (const SplitGroup& split : bundle.plan->split_groups) {
      const Place place{&bundle, &bundle.plan->groups[split.group]};
      if (!is_wanted(place)) continue;
      const int64_t first = bundle.first_partial_row + split.partial_row;
      const int64_t rows = place.group->size();
      for (int64_t other = rows; other < rows * split.pieces; ++other) {
        partial.merge(first + other % rows, first + other);
      }
      finish(place, partial, first);
    }
  });
}

}  // namespace

template <class Storage>
void attention_forward(Call& call, LentProducts<Storage> lent) {
  constexpr int kOwnLanes = kLanes<SumOf<Storage>>;
  const attention::ForwardProblem<Storage> problem(call);
  const std::unique_ptr<ChosenKeys> chosen = chosen_keys_of(problem);
  if (chosen && prepare_block_path(problem, *chosen, kOwnLanes)) {
    return forward_by_blocks(call, problem, *chosen, lent.of_rounded);
  }
  attend_groups<Storage>(
      problem, Schedule(problem, chosen.get(), kOwnLanes), &problem.out, lent.of_stored,
      [](const Place&) { return true; },
      [&](const Place& place, const RunningRows<SumOf<Storage>>& rows, int64_t first) {
        write_outputs(problem, place, rows, first);
      });
}

template <class Storage>
void recount_rows(const attention::Inputs<Storage>& inputs, const Schedule& schedule,
                  MakeProducts<Storage> make, Recount<Storage>& recount) {
  attention::Inputs<Storage> scores_alone = inputs;
  scores_alone.value_size = 0;
  scores_alone.dropout = {};
  attend_groups<Storage>(
      scores_alone, schedule, nullptr, make,
      [&](const Place& place) { return recount.is_needed_at(place); },
      [&](const Place& place, const RunningRows<SumOf<Storage>>& rows, int64_t first) {
        recount.record(place, &rows.tops[first], &rows.totals[first]);
      });
}

template void recount_rows(const attention::Inputs<float>&, const Schedule&, MakeProducts<float>,
                           Recount<float>&);
template void recount_rows(const attention::Inputs<double>&, const Schedule&, MakeProducts<double>,
                           Recount<double>&);
template void recount_rows(const attention::Inputs<Float16>&, const Schedule&,
                           MakeProducts<Float16>, Recount<Float16>&);
template void recount_rows(const attention::Inputs<BFloat16>&, const Schedule&,
                           MakeProducts<BFloat16>, Recount<BFloat16>&);

// For pair_products.cc.
template void attention_forward(Call&, LentProducts<float>);
template void attention_forward(Call&, LentProducts<BFloat16>);

OARLOCK_END_TARGET

namespace oarlock::cpu::OARLOCK_TARGET {

void add_attention_forward(Backend& backend) {
  const auto run = []<class T>(Call& call) { attention_forward<T>(call, {}); };
  add_kernels<float, double, Float16, BFloat16>(
      backend, "sparse_attention", run,
      {"pattern_of_key_heads", "key_range", "pattern=None", "relative_bias"});
  add_kernels<float, double, Float16, BFloat16>(backend, "selected_attention", run);
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
