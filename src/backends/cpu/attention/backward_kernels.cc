// The backward pass.
//
// With weight = exp(score - lse), dweight = grad · v and mean = grad · out - grad_lse, the gradient
// of a score is weight * (dweight - mean). It weights the sums that give dq and dk, as `weight`
// does for dv. dq and dk also need the scale: dweight and mean carry one factor of it, and q and dq
// the other. With a bias, whose gradient lacks the scale, the first factor comes in later.
//
// A recounted row has its top in place of lse. Its weights then lack a share, 1 / total, which goes
// into its grad and grad_lse instead, since every term is linear in those.
//
// Where one key has all the weight, out is its value and the difference should be exactly 0. So
// each path takes its means in the order in which it takes its dweights.
#include <algorithm>
#include <array>
#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/adding.h"
#include "backends/cpu/attention/adjustments.h"
#include "backends/cpu/attention/bias_gradient.h"
#include "backends/cpu/attention/block_path.h"
#include "backends/cpu/attention/key_feed.h"
#include "backends/cpu/attention/recount.h"
#include "backends/cpu/attention/scores.h"
#include "backends/cpu/attention/softmax.h"
#include "base/parallel.h"

OARLOCK_BEGIN_TARGET
namespace {

/// One thread's scratch, and the walk over a stripe.
template <class Storage>
class BackwardWorker {
 public:
  using T = SumOf<Storage>;

  BackwardWorker(const attention::BackwardProblem<Storage>& problem, const Schedule& schedule,
                 const KeyTables<Storage>& tables, const Recount<Storage>& recount,
                 const BiasGradient<Storage>* dbias, TableGradient* dtable,
                 MakeProducts<Storage> make)
      : problem_(problem),
        recount_(recount),
        products_(products_for<Direction::kBackward>(schedule.product_sizes(problem), make)),
        rounds_grads_(make != nullptr),
        feed_(problem, tables, *products_),
        scale_(problem.scale),
        adjustments_(adjustments_for<Storage>(problem, problem.bias)),
        dbias_(dbias),
        dtable_(dtable),
        dweight_factor_(is_biased() ? 1 : scale_.dot_factor),
        dk_(problem.head_size),
        dv_(problem.value_size),
        queries_(kMaxGroupRows, problem.head_size),
        grads_(kMaxGroupRows, problem.value_size),
        out_(kMaxGroupRows, problem.value_size),
        dq_(kMaxGroupRows, problem.head_size),
        dq_columns_(queries_.stride() * kPanelRows<T>),
        weights_(kScratchValues),
        dscores_(kScratchValues) {
    ones_.fill(1);
  }

  void run(const Stripe& stripe, std::span<const Bundle> bundles) {
    start_stripe(stripe);
    const int lots = dtable_ != nullptr ? dtable_->lots : stripe.parts;
    for (const Bundle& bundle : bundles) {
      int64_t work_before = 0;
      for (const Group& group : bundle.plan->groups) {
        const int lot = lot_of(work_before, *bundle.plan, lots);
        owns_rows_ = stripe.owns(lot, lots);
        work_before += group.work;
        if (!owns_rows_ && !own_keys_.meets(group.bounds)) continue;
        const bool last = &group == &bundle.plan->groups.back();
        run_group({&bundle, &group, owns_rows_ ? KeyRange{} : own_keys_},
                  {&bundle, last ? nullptr : &group + 1});
        if (dtable_ == nullptr) continue;
        TableBias<T>& table = *adjustments_->table();
        if (last || lot != lot_of(work_before, *bundle.plan, lots) || table.is_due()) {
          dtable_->take_from(table, bundle, lot);
        }
      }
    }
    dk_.finish();
    dv_.finish();
  }

 private:
  static constexpr int64_t kScratchValues =
      std::max<int64_t>(KeyChunk::kCapacity * kPanelRows<T>, 2 * kPairValues);

  [[nodiscard]] bool is_biased() const { return problem_.bias || problem_.relative_bias; }

  void start_stripe(const Stripe& stripe) {
    const int64_t batch = stripe.key_head / problem_.kv_heads;
    own_keys_ = {stripe.keys.first, std::min(stripe.keys.end, static_cast<int32_t>(problem_.keys))};
    const int64_t kv_head = stripe.key_head % problem_.kv_heads;
    dk_.own(problem_.dk.row(batch, kv_head, 0), problem_.dk.row_stride, own_keys_);
    dv_.own(problem_.dv.row(batch, kv_head, 0), problem_.dv.row_stride, own_keys_);
  }

  void run_group(const Place& place, const Place& next) {
    place_ = place;
    staged_.reset();
    if (adjustments_) adjustments_->start(place);
    feed_.start(place, owns_rows_ ? next : Place{});
    if (owns_rows_) {
      feed_.expect_rows(place, problem_.dq, problem_.head_size);
      feed_.expect_rows(next, problem_.q, problem_.head_size);
      feed_.expect_rows(next, problem_.grad, problem_.value_size);
      feed_.expect_rows(next, problem_.out, problem_.value_size);
      dq_.clear(0, place.group->size());
    }
    for_each_panel<T>(*place.group, [this](int first_row, std::span<const Band> bands) {
      run_panel(first_row, bands);
    });
    run_rows();
    if (!owns_rows_) return;
    for (int row = 0; row < place.group->size(); ++row) {
      write_row(dq_[row], problem_.head_size, scale_.query_factor, place.row_in(problem_.dq, row));
    }
  }

  /// Reads a row's inputs, the first time that a pair needs them.
  void stage(int row) {
    if (staged_[row]) return;
    staged_[row] = true;
    if (row >= place_.group->size()) {
      queries_.clear(row, 1);
      grads_.clear(row, 1);
      out_.clear(row, 1);
      lse_[row] = kInfinity<T>;
      grad_lse_[row] = 0;
      return;
    }
    const auto read = [&](const attention::Heads<const Storage>& from, int width, T factor, T* to) {
      read_row(place_.row_in(from, row), from.column_stride, width, factor, to);
    };
    const auto [base, share] = recount_.weighting_of(place_, row);
    read(problem_.q, problem_.head_size, scale_.query_factor, queries_[row]);
    read(problem_.grad, problem_.value_size, share, grads_[row]);
    if (rounds_grads_ && (!HalfFloat<Storage> || share != 1)) round_to_bfloat16(grads_[row]);
    read(problem_.out, problem_.value_size, 1, out_[row]);
    // Where no key has weight, lse is -inf. As +inf it makes every weight 0 again.
    lse_[row] = base == -kInfinity<T> ? kInfinity<T> : base;
    grad_lse_[row] =
        problem_.grad_lse ? *place_.row_in(*problem_.grad_lse, row) * share * dweight_factor_ : 0;
  }

  void round_to_bfloat16(T* grad) const {
    if constexpr (std::is_same_v<T, float>) {
      for (int column = 0; column < grads_.stride(); column += kLanes<T>) {
        store(grad + column, widen(narrow(load(grad + column), BFloat16()), BFloat16()));
      }
    }
  }

  void run_panel(int first_row, std::span<const Band> bands) {
    const auto needed = [this](const Band& band) { return feed_.reaches(band); };
    if (std::none_of(bands.begin(), bands.end(), needed)) return;
    for (int row = first_row; row < first_row + kPanelRows<T>; ++row) {
      stage(row);
    }
    products_->take_rows(kKeys, queries_[first_row]);
    products_->take_rows(kValues, grads_[first_row]);
    products_->find_means(out_[first_row], dweight_factor_, &means_[first_row]);
    for (int row = first_row; row < first_row + kPanelRows<T>; ++row) {
      means_[row] -= grad_lse_[row];
    }
    std::fill_n(dq_columns_.data(), dq_.stride() * kPanelRows<T>, T{0});
    for (const Band& band : bands) {
      run_band(band);
    }
    if (owns_rows_)
      transpose_matrix(dq_columns_.data(), dq_.stride(), kPanelRows<T>, dq_[first_row]);
  }

  void run_band(const Band& band) {
    feed_.for_each_chunk(band, [&](const KeyChunk& chunk) {
      products_->dot(kKeys, scale_.dot_factor, weights_.data());
      products_->dot(kValues, dweight_factor_, dscores_.data());
      bool finite = true;
      with_vectors<T>(band, [&](auto vectors) {
        finite = masked_keys_are_finite<vectors>(chunk, weights_.data(), dscores_.data());
      });
      const ChunkPairs<T> pairs{band, chunk};
      if (adjustments_) adjust_inputs(pairs, weights_.data(), dscores_.data());
      products_->differentiate(&lse_[band.first_row], &means_[band.first_row], weights_.data(),
                               dscores_.data());
      if (adjustments_) adjust_results(pairs);
      add_chunk(band, chunk, /*uses_masks=*/!finite);
    });
  }

  void add_chunk(const Band& band, const KeyChunk& chunk, bool uses_masks) {
    if (owns_rows_) products_->add_to_panel(kKeys, dscores_.data(), uses_masks, dq_columns_.data());
    const auto owned = [this](int32_t key) { return own_keys_.holds(key); };
    const int32_t* begin = chunk.keys.data();
    const int32_t* end = begin + chunk.count;
    const bool owns_all = own_keys_.covers(band.bounds);
    for (const int32_t* next = begin; (next = std::find_if(next, end, owned)) != end;) {
      const auto first = static_cast<int>(next - begin);
      next = owns_all ? end : std::find_if_not(next, end, owned);
      const int count = static_cast<int>(next - begin) - first;
      products_->add_to_keys(kKeys, dscores_.data(), first, count, uses_masks,
                             dk_.point_at(begin + first, count));
      products_->add_to_keys(kValues, weights_.data(), first, count, uses_masks,
                             dv_.point_at(begin + first, count));
    }
  }

  void run_rows() {
    T* scores = &weights_[kPairValues];
    T* dweights = &dscores_[kPairValues];
    feed_.for_each_batch([&](const LoadedBatch<Storage>& batch) {
      const int count = batch.list.count + PairBatch::kLookahead;
      T* const* dk = dk_.point_at(batch.list.keys.data(), count);
      T* const* dv = dv_.point_at(batch.list.keys.data(), count);
      for_each_slice(batch.list, /*pairs=*/256, [&](const Slice& slice) {
        for (const Segment segment : slice.all()) {
          stage(segment.row);
          means_[segment.row] = dot_rows(grads_[segment.row], out_[segment.row],
                                         problem_.value_size, dweight_factor_) -
                                grad_lse_[segment.row];
        }
        dot_slice(slice, batch.keys, dk, queries_, problem_.head_size, scale_.dot_factor, scores);
        dot_slice(slice, batch.values, dv, grads_, problem_.value_size, dweight_factor_, dweights);
        const SlicePairs<T> pairs{batch.list, slice.all()};
        if (adjustments_) adjust_inputs(pairs, scores, dweights);
        differentiate_pairs(slice.all(), lse_.data(), means_.data(), scores, dweights,
                            weights_.data(), dscores_.data());
        if (adjustments_) adjust_results(pairs);
        if (owns_rows_) {
          add_slice(slice, dscores_.data(), batch.keys, ones_.data(), dq_, problem_.head_size,
                    batch.upcoming);
        }
        scatter_slice(slice, dscores_.data(), queries_, problem_.head_size, dk);
        scatter_slice(slice, weights_.data(), grads_, problem_.value_size, dv);
      });
    });
  }

  template <class Pairs>
  void adjust_inputs(const Pairs& pairs, T* scores, T* dweights) {
    adjustments_->change_scores(pairs, scores, /*keeps_slopes=*/true);
    adjustments_->drop(pairs, dweights);
  }

  template <class Pairs>
  void adjust_results(const Pairs& pairs) {
    if (dbias_ != nullptr && owns_rows_) {
      adjustments_->collect_dbias(pairs, dscores_.data(), dbias_->rows_of(*place_.bundle));
    }
    if (dtable_ != nullptr && owns_rows_) {
      const auto& [where, keys] = pairs;
      adjustments_->table()->collect(where, keys, dscores_.data());
    }
    adjustments_->undo_cap(pairs, is_biased() ? scale_.dot_factor : 1, dscores_.data());
    adjustments_->drop(pairs, weights_.data());
  }

  const attention::BackwardProblem<Storage>& problem_;
  const Recount<Storage>& recount_;
  std::unique_ptr<PanelProducts<Storage>> products_;
  /// Whether the products do. The means must then come from the same numbers.
  bool rounds_grads_;
  KeyFeed<Storage> feed_;
  const Scale<T> scale_;
  std::unique_ptr<Adjustments<Storage>> adjustments_;
  const BiasGradient<Storage>* dbias_;
  TableGradient* dtable_;
  /// A bias's gradient must be taken before the scale, which then comes last even if that gradient
  /// is unwanted, so that the others keep their bits.
  T dweight_factor_;
  Place place_;
  KeyRange own_keys_;
  bool owns_rows_ = false;
  GradientRows<Storage> dk_;
  GradientRows<Storage> dv_;

  std::bitset<kMaxGroupRows> staged_;
  PaddedRows<T> queries_;
  PaddedRows<T> grads_;
  PaddedRows<T> out_;
  PaddedRows<T> dq_;
  std::array<T, kMaxGroupRows> lse_;
  std::array<T, kMaxGroupRows> grad_lse_;
  std::array<T, kMaxGroupRows> means_;

  Buffer<T> dq_columns_;
  Buffer<T> weights_;
  Buffer<T> dscores_;
  std::array<T, PairBatch::kMaxSegments> ones_;
};

}  // namespace

template <class Storage>
void attention_backward(Call& call, LentProducts<Storage> lent) {
  constexpr int kOwnLanes = kLanes<SumOf<Storage>>;
  const attention::BackwardProblem<Storage> problem(call);
  const std::unique_ptr<ChosenKeys> chosen = chosen_keys_of(problem);
  if (chosen && prepare_block_path(problem, *chosen, kOwnLanes)) {
    return backward_by_blocks(call, problem, *chosen, lent.of_rounded);
  }
  const Schedule schedule(problem, chosen.get(), kOwnLanes);
  Recount<Storage> recount(problem);
  if (recount.is_needed()) recount_rows(problem, schedule, lent.of_stored, recount);
  const int threads = schedule.threads(5);
  KeyTables<Storage> tables(problem, schedule, threads, /*whole_heads=*/true);
  std::optional<BiasGradient<Storage>> dbias;
  if (problem.dbias) dbias.emplace(problem, *problem.dbias, threads);
  std::optional<TableGradient> dtable;
  if (problem.relative_bias && problem.drelative_bias)
    dtable.emplace(problem, *problem.relative_bias);
  const auto run = [&](Interval heads) {
    const std::vector<Stripe> stripes = schedule.stripes_of(heads, threads);
    parallel_workers(std::ssize(stripes), threads, [&](TaskQueue& queue) {
      const auto worker = std::make_unique<BackwardWorker<Storage>>(
          problem, schedule, tables, recount, dbias ? &*dbias : nullptr,
          dtable ? &*dtable : nullptr, lent.of_stored);
      while (queue.take()) {
        const Stripe& stripe = stripes[queue.task()];
        worker->run(stripe, schedule.bundles_of({stripe.key_head, stripe.key_head + 1}));
      }
    });
  };
  tables.for_each_wave(
      [&](Interval heads) { dbias ? dbias->for_each_round(heads, run) : run(heads); });
  if (dbias) dbias->finish();
  if (dtable && problem.drelative_bias) dtable->write(*problem.drelative_bias);
}

// For pair_products.cc.
template void attention_backward(Call&, LentProducts<float>);
template void attention_backward(Call&, LentProducts<BFloat16>);

OARLOCK_END_TARGET

namespace oarlock::cpu::OARLOCK_TARGET {

void add_attention_backward(Backend& backend) {
  const auto run = []<class T>(Call& call) { attention_backward<T>(call, {}); };
  add_kernels<float, double, Float16, BFloat16>(
      backend, "sparse_attention_backward", run,
      {"pattern_of_key_heads", "key_range", "pattern=None", "relative_bias", "dbias=None",
       "drelative_bias=None"});
  add_kernels<float, double, Float16, BFloat16>(backend, "selected_attention_backward", run);
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
