// The backward pass.
//
// With weight = exp(score - lse), dweight = grad · v and mean = grad · out, the gradient of a score
// is weight * (dweight - mean). dq and dk are sums weighted by that, and dv one weighted by `weight`.
#include <algorithm>
#include <array>
#include <bitset>
#include <vector>

#include "backends/cpu/attention/kernels.h"
#include "backends/cpu/attention/scores.h"
#include "backends/cpu/attention/softmax.h"
#include "base/parallel.h"

OARLOCK_BEGIN_TARGET
namespace {

/// One thread's scratch, and the walk over a stripe.
template <class Storage, class Hook>
class BackwardWorker {
 public:
  using T = SumOf<Storage>;

  explicit BackwardWorker(const attention::BackwardProblem<Storage>& problem)
      : problem_(problem),
        keys_(problem.k, problem.head_size, PairBatch::kCapacity),
        values_(problem.v, problem.value_size, PairBatch::kCapacity),
        queries_(kMaxGroupRows, problem.head_size),
        grads_(kMaxGroupRows, problem.value_size),
        out_(1, problem.value_size),
        dq_(kMaxGroupRows, problem.head_size),
        query_columns_(queries_.stride() * kPanelRows<T>),
        grad_columns_(grads_.stride() * kPanelRows<T>),
        dq_columns_(queries_.stride() * kPanelRows<T>),
        weights_(kScratchValues),
        dscores_(kScratchValues) {
    ones_.fill(1);
  }

  void run(const Stripe& stripe, std::span<const Bundle> bundles) {
    start_stripe(stripe);
    for (const Bundle& bundle : bundles) {
      int64_t work_before = 0;
      for (const Group& group : bundle.plan->groups) {
        owns_rows_ = stripe.owns(work_before, *bundle.plan);
        work_before += group.work;
        if (owns_rows_ || own_keys_.meets(group.bounds)) run_group({&bundle, &group});
      }
    }
  }

 private:
  static constexpr int64_t kScratchValues =
      std::max<int64_t>(KeyChunk::kCapacity * kPanelRows<T>, 2 * kPairValues);

  void start_stripe(const Stripe& stripe) {
    own_keys_ = stripe.keys;
    choice_.filter = problem_.key_filter(stripe.batch);
    keys_.choose_head(stripe.batch, stripe.kv_head);
    values_.choose_head(stripe.batch, stripe.kv_head);
    dk_ = cleared(problem_.dk, stripe, problem_.head_size);
    dv_ = cleared(problem_.dv, stripe, problem_.value_size);
  }

  KeyGradients<T> cleared(const attention::Heads<Storage>& tensor, const Stripe& stripe,
                          int width) const {
    const KeyGradients<T> rows{tensor.row(stripe.batch, stripe.kv_head, 0), tensor.row_stride, width};
    const auto end = static_cast<int32_t>(std::min<int64_t>(stripe.keys.end, problem_.keys));
    if (rows.stride == width) {
      std::fill(rows[stripe.keys.first], rows[end], T{0});
      return rows;
    }
    for (int32_t key = stripe.keys.first; key < end; ++key) {
      std::fill_n(rows[key], width, T{0});
    }
    return rows;
  }

  void run_group(const Place& place) {
    place_ = place;
    choice_.range = owns_rows_ ? KeyRange{} : own_keys_;
    staged_.reset();
    if (owns_rows_) dq_.clear(0, place.group->size());
    for_each_panel<T>(*place.group, [this](int first_row, std::span<const Band> bands) {
      run_panel(first_row, bands);
    });
    run_rows();
    if (!owns_rows_) return;
    for (int row = 0; row < place.group->size(); ++row) {
      write_row(dq_[row], problem_.head_size, static_cast<T>(problem_.scale),
                place.row_in(problem_.dq, row));
    }
  }

  /// Reads a row's inputs, the first time that a pair needs them.
  void stage(int row) {
    if (staged_[row]) return;
    staged_[row] = true;
    if (row >= place_.group->size()) {
      queries_.clear(row, 1);
      grads_.clear(row, 1);
      lse_[row] = kInfinity<T>;
      means_[row] = 0;
      return;
    }
    const auto read = [&](const attention::Heads<const Storage>& from, int width, T factor, T* to) {
      read_row(place_.row_in(from, row), from.column_stride, width, factor, to);
    };
    read(problem_.q, problem_.head_size, static_cast<T>(problem_.scale), queries_[row]);
    read(problem_.grad, problem_.value_size, 1, grads_[row]);
    read(problem_.out, problem_.value_size, 1, out_[0]);
    Vec<T> mean{};
    for (int column = 0; column < grads_.stride(); column += kLanes<T>) {
      mean = multiply_add(load(grads_[row] + column), load(out_[0] + column), mean);
    }
    means_[row] = sum_across(mean)[0];
    // Where no key has weight, lse is -inf. As +inf it makes every weight 0 again.
    const T lse = *place_.row_in(problem_.lse, row);
    lse_[row] = lse == -kInfinity<T> ? kInfinity<T> : lse;
  }

  void run_panel(int first_row, std::span<const Band> bands) {
    const auto needed = [this](const Band& band) { return choice_.range.meets(band.bounds); };
    if (std::none_of(bands.begin(), bands.end(), needed)) return;
    for (int row = first_row; row < first_row + kPanelRows<T>; ++row) {
      stage(row);
    }
    transpose_matrix(queries_[first_row], kPanelRows<T>, queries_.stride(), query_columns_.data());
    transpose_matrix(grads_[first_row], kPanelRows<T>, grads_.stride(), grad_columns_.data());
    std::fill_n(dq_columns_.data(), dq_.stride() * kPanelRows<T>, T{0});
    for (const Band& band : bands) {
      if (band.rows > kLanes<T>) {
        run_band<kPanelVectors>(band);
      } else {
        run_band<1>(band);
      }
    }
    if (owns_rows_) transpose_matrix(dq_columns_.data(), dq_.stride(), kPanelRows<T>, dq_[first_row]);
  }

  template <int kVectors>
  void run_band(const Band& band) {
    const int lane = band.first_row % kPanelRows<T>;
    for (ChunkReader reader(*place_.group, band, choice_); reader.read(chunk_);) {
      const T* const* keys = keys_.load_rows(chunk_.keys.data(), chunk_.count);
      const T* const* values = values_.load_rows(chunk_.keys.data(), chunk_.count);
      score_chunk<kVectors>(place_, band, chunk_, keys, &query_columns_[lane], problem_.head_size,
                            hook_, weights_.data());
      dot_with_panel<kVectors>(values, chunk_.count, &grad_columns_[lane], problem_.value_size,
                               dscores_.data());
      const bool finite = differentiate_chunk<kVectors>(
          chunk_, &lse_[band.first_row], &means_[band.first_row], weights_.data(), dscores_.data());
      if (finite) {
        add_chunk<kVectors, false>(band, keys);
      } else {
        add_chunk<kVectors, true>(band, keys);
      }
    }
  }

  template <int kVectors, bool kUseMasks>
  void add_chunk(const Band& band, const T* const* keys) {
    if (owns_rows_) {
      const Vec<T> keep[] = {splat(T{1}), splat(T{1})};
      add_to_panel<kVectors>(dscores_.data(), keys, chunk_.count, masks_of<kUseMasks>(chunk_, 0),
                             keep, &dq_columns_[band.first_row % kPanelRows<T>], problem_.head_size);
    }
    const auto owned = [this](int32_t key) { return own_keys_.holds(key); };
    const int32_t* begin = chunk_.keys.data();
    const int32_t* end = begin + chunk_.count;
    const bool owns_all = own_keys_.covers(band.bounds);
    for (const int32_t* next = begin; (next = std::find_if(next, end, owned)) != end;) {
      const auto first = static_cast<int>(next - begin);
      next = owns_all ? end : std::find_if_not(next, end, owned);
      const auto add = [&](const Buffer<T>& factors, const PaddedRows<T>& rows, KeyGradients<T> to) {
        add_to_keys(&factors[first * kPanelRows<T>], begin + first,
                    static_cast<int>(next - begin) - first, masks_of<kUseMasks>(chunk_, first),
                    rows[band.first_row], band.rows, rows.stride(), to);
      };
      add(dscores_, queries_, dk_);
      add(weights_, grads_, dv_);
    }
  }

  void run_rows() {
    T* scores = &weights_[kPairValues];
    T* dweights = &dscores_[kPairValues];
    for (PairReader reader(*place_.group, choice_); reader.read(batch_);) {
      for (const Segment segment : batch_.segments()) {
        stage(segment.row);
      }
      const T* const* keys = keys_.load_rows(batch_.keys.data(), batch_.count);
      const T* const* values = values_.load_rows(batch_.keys.data(), batch_.count);
      dot_pairs(batch_, values, grads_, problem_.value_size, dweights);
      score_pairs(place_, batch_, keys, queries_, problem_.head_size, hook_, scores);
      differentiate_pairs(batch_, lse_.data(), means_.data(), scores, dweights, weights_.data(),
                          dscores_.data());
      if (owns_rows_) {
        add_to_rows(batch_, dscores_.data(), keys, ones_.data(), dq_, problem_.head_size);
      }
      scatter_to_keys(batch_, dscores_.data(), queries_, own_keys_, dk_);
      scatter_to_keys(batch_, weights_.data(), grads_, own_keys_, dv_);
    }
  }

  const attention::BackwardProblem<Storage>& problem_;
  Hook hook_;
  Place place_;
  KeyChoice choice_;
  KeyRange own_keys_;
  bool owns_rows_ = false;
  RowLoader<Storage> keys_;
  RowLoader<Storage> values_;
  KeyGradients<T> dk_{};
  KeyGradients<T> dv_{};

  std::bitset<kMaxGroupRows> staged_;
  PaddedRows<T> queries_;
  PaddedRows<T> grads_;
  PaddedRows<T> out_;
  PaddedRows<T> dq_;
  std::array<T, kMaxGroupRows> lse_;
  std::array<T, kMaxGroupRows> means_;

  Buffer<T> query_columns_;
  Buffer<T> grad_columns_;
  Buffer<T> dq_columns_;
  Buffer<T> weights_;
  Buffer<T> dscores_;
  KeyChunk chunk_;
  PairBatch batch_;
  std::array<T, PairBatch::kMaxSegments> ones_;
};

}  // namespace

template <class Storage>
void attention_backward(const KernelCall& call) {
  const attention::BackwardProblem<Storage> problem(call);
  const Schedule schedule(problem, kLanes<SumOf<Storage>>);
  const int threads = schedule.threads(5);
  const std::vector<Stripe> stripes = schedule.stripes(threads);
  parallel_workers(std::ssize(stripes), threads, [&](TaskQueue& queue) {
    BackwardWorker<Storage, PlainScores> worker(problem);
    while (queue.take()) {
      const Stripe& stripe = stripes[queue.task()];
      worker.run(stripe, schedule.bundles_of(stripe.batch, stripe.kv_head));
    }
  });
}

template void attention_backward<float>(const KernelCall&);
template void attention_backward<double>(const KernelCall&);

OARLOCK_END_TARGET
