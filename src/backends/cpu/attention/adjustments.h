// The soft cap, the biases and dropout, for both paths and both directions.
//
// Each is a pass of its own over a chunk's or a slice's values, while they are in the first cache.
// A call with none of them makes no Adjustments.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/attention/bias.h"
#include "backends/cpu/attention/dropping.h"
#include "backends/cpu/attention/row_products.h"
#include "backends/cpu/attention/softcap.h"
#include "backends/cpu/attention/table_bias.h"

OARLOCK_BEGIN_TARGET

/// Room for a value for each pair of a chunk or of a batch.
template <class T>
inline constexpr int64_t kPairRoom = std::max<int64_t>(KeyChunk::kCapacity* kPanelRows<T>,
                                                       kPairValues);

/// The pairs that the panel path is working on.
template <class T>
struct ChunkPairs {
  /// Visits the places of vectors that cover them, each once.
  template <class Visit>
  OARLOCK_INLINE void for_each_vector(const Visit& visit) const {
    const int64_t step = band.rows > kLanes<T> ? kLanes<T> : kPanelRows<T>;
    for (int64_t at = 0, end = chunk.count * kPanelRows<T>; at < end; at += step) {
      visit(at);
    }
  }

  const Band& band;
  const KeyChunk& chunk;
};

/// Those of the row path. What lies after them is free to be written.
template <class T>
struct SlicePairs {
  template <class Visit>
  OARLOCK_INLINE void for_each_vector(const Visit& visit) const {
    for (int64_t at = segments.front().first, end = segments.back().end(); at < end;
         at += kLanes<T>) {
      visit(at);
    }
  }

  const PairBatch& batch;
  Segments segments;
};

template <class Storage>
class Adjustments {
 public:
  using T = SumOf<Storage>;

  using Bias = std::optional<attention::Heads<const Storage>>;

  Adjustments(const attention::Geometry& in, const Bias& bias) {
    if (in.softcap) cap_.emplace(*in.softcap);
    if (bias) bias_.emplace(in, *bias);
    if (in.relative_bias) table_.emplace(*in.relative_bias);
    if (in.dropout.is_on()) dropout_.emplace(in);
    std::fill_n(gains_.data(), kPairRoom<T>, T{0});
  }

  void start(const Place& place) {
    if (bias_) bias_->start(place);
    if (table_) table_->start(place);
    if (dropout_) dropout_->start(place);
  }

  /// Before softmax.
  template <class Pairs>
  OARLOCK_NOINLINE void change_scores(const Pairs& pairs, T* scores, bool keeps_slopes) {
    apply_cap(pairs, scores, keeps_slopes);
    const auto& [where, keys] = pairs;
    if (bias_) bias_->add_to(where, keys, scores);
    if (table_) table_->add_to(where, keys, scores);
    if (dropout_) dropout_->find(where, keys, gains_.data());
  }

  /// The same for the block path, which has no bias.
  OARLOCK_NOINLINE void change_block_scores(const ChunkPairs<T>& pairs, attention::Draws draws,
                                            const uint32_t* query_words, T* scores,
                                            bool keeps_slopes) {
    apply_cap(pairs, scores, keeps_slopes);
    if (dropout_)
      dropout_->find_for_block(pairs.band, pairs.chunk, draws, query_words, gains_.data());
  }

  // The rest are for the pairs whose scores were changed last.

  /// For weights, or their gradients.
  template <class Pairs>
  OARLOCK_NOINLINE void drop(const Pairs& pairs, T* values) const {
    if (!dropout_) return;
    const T* gains = gains_.data();
    pairs.for_each_vector(
        [=](int64_t at) { store(values + at, load(values + at) * load(gains + at)); });
  }

  void collect_dbias(const ChunkPairs<T>& pairs, const T* dscores, Matrix<T> dbias) {
    if (bias_) bias_->collect(pairs.band, pairs.chunk, dscores, dbias);
  }
  void collect_dbias(const SlicePairs<T>& /*pairs*/, const T* dscores, Matrix<T> dbias) {
    if (bias_) bias_->collect(dscores, dbias);
  }

  /// Null without a relative bias.
  TableBias<T>* table() { return table_ ? &*table_ : nullptr; }

  /// Takes the scores' gradients back through the cap, and multiplies them by `factor`.
  template <class Pairs>
  OARLOCK_NOINLINE void undo_cap(const Pairs& pairs, T factor, T* dscores) const {
    if (!cap_ && factor == 1) return;
    const T* slopes = cap_ ? slopes_.data() : nullptr;
    pairs.for_each_vector([=](int64_t at) {
      const Vec<T> scaled = load(dscores + at) * factor;
      store(dscores + at, slopes != nullptr ? scaled * load(slopes + at) : scaled);
    });
  }

 private:
  template <class Pairs>
  OARLOCK_INLINE void apply_cap(const Pairs& pairs, T* scores, bool keeps_slopes) {
    if (!cap_) return;
    const Softcap<T> cap = *cap_;
    T* slopes = slopes_.data();
    if (keeps_slopes) {
      pairs.for_each_vector([&](int64_t at) {
        const auto [score, slope] = cap.apply(load(scores + at));
        store(scores + at, score);
        store(slopes + at, slope);
      });
    } else {
      pairs.for_each_vector(
          [&](int64_t at) { store(scores + at, cap.apply(load(scores + at)).score); });
    }
  }

  std::optional<Softcap<T>> cap_;
  std::optional<PairBias<Storage>> bias_;
  std::optional<TableBias<T>> table_;
  std::optional<DropoutGains<T>> dropout_;
  Buffer<T> slopes_{kPairRoom<T>};
  Buffer<T> gains_{kPairRoom<T>};
};

/// Null if the call has nothing to adjust.
template <class Storage>
std::unique_ptr<Adjustments<Storage>> adjustments_for(
    const attention::Geometry& in, const typename Adjustments<Storage>::Bias& bias) {
  if (!in.softcap && !bias && !in.relative_bias && !in.dropout.is_on()) return nullptr;
  return std::make_unique<Adjustments<Storage>>(in, bias);
}

OARLOCK_END_TARGET
