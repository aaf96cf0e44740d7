// Softmax taken a few keys at a time.
//
// A row keeps its top score so far, and its total of exp(score - top). Each step turns scores into
// such weights, and says by what factor the row's earlier sums must shrink to match the new top.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/attention/key_batches.h"
#include "backends/cpu/attention/panel_products.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

/// The top of a row with no key yet. It is finite, so that a score of -inf has weight 0, not NaN.
template <class T>
inline constexpr T kNoTop = std::numeric_limits<T>::lowest();

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// One step for a band, with a row in each lane. `tops` and `totals` start at its first row.
template <int kVectors, class T>
OARLOCK_NOINLINE void absorb_chunk(const KeyChunk& chunk, T* scores, T* tops, T* totals,
                                   Vec<T>* keep) {
  const int count = chunk.count;
  Vec<T> top[kVectors];
  Vec<T> total[kVectors] = {};
  OARLOCK_UNROLL
  for (int part = 0; part < kVectors; ++part) {
    top[part] = load(tops + part * kLanes<T>);
  }
  const bool masked = chunk.masked;
  for (int key = 0; key < count; ++key) {
    OARLOCK_UNROLL
    for (int part = 0; part < kVectors; ++part) {
      T* line = scores + key * kPanelRows<T> + part * kLanes<T>;
      Vec<T> score = load(line);
      if (masked) {
        score = select(chunk.rows[key] >> (part * kLanes<T>), score, splat(-kInfinity<T>));
        store(line, score);
      }
      top[part] = max(score, top[part]);
    }
  }
  for (int key = 0; key < count; ++key) {
    OARLOCK_UNROLL
    for (int part = 0; part < kVectors; ++part) {
      T* line = scores + key * kPanelRows<T> + part * kLanes<T>;
      const Vec<T> weight = exp_nonpositive(load(line) - top[part]);
      store(line, weight);
      total[part] += weight;
    }
  }
  OARLOCK_UNROLL
  for (int part = 0; part < kVectors; ++part) {
    const int lane = part * kLanes<T>;
    keep[part] = exp_nonpositive(load(tops + lane) - top[part]);
    store(tops + lane, top[part]);
    store(totals + lane, multiply_add(load(totals + lane), keep[part], total[part]));
  }
}

/// One step for each segment of a batch, with a key in each lane.
template <class T>
OARLOCK_NOINLINE void absorb_pairs(const PairBatch& batch, const T* scores, T* weights, T* tops,
                                   T* totals, T* keep) {
  for (const auto [row, first, count] : batch.segments()) {
    const auto scores_at = [&, first = first, count = count](int done) {
      return select_first(count - done, load(scores + first + done), splat(-kInfinity<T>));
    };
    const Vec<T> old_top = splat(tops[row]);
    Vec<T> top = old_top;
    for (int done = 0; done < count; done += kLanes<T>) {
      top = max(scores_at(done), top);
    }
    top = max_across(top);
    Vec<T> total{};
    for (int done = 0; done < count; done += kLanes<T>) {
      const Vec<T> weight = exp_nonpositive(scores_at(done) - top);
      store(weights + first + done, weight);
      total += weight;
    }
    const T kept = totals[row] == 0 ? 0 : exp_nonpositive(old_top - top)[0];
    *keep++ = kept;
    tops[row] = top[0];
    totals[row] = totals[row] * kept + sum_across(total)[0];
  }
}

/// A weight, from its row's finished lse. Rounding can leave that below a huge score.
template <class V>
OARLOCK_INLINE V weight_of(V score, V lse) {
  return exp_nonpositive(min(V{}, score - lse));
}

/// Turns a chunk's scores into weights, and its dweights into the scores' gradients, in place.
/// Returns false if a masked key meets a NaN or an infinity, which a zero would not keep out.
template <int kVectors, class T>
OARLOCK_NOINLINE bool differentiate_chunk(const KeyChunk& chunk, const T* lse, const T* means,
                                          T* scores, T* dweights) {
  Vec<T> probe{};
  const int count = chunk.count;
  const bool masked = chunk.masked;
  for (int part = 0; part < kVectors; ++part) {
    const int lane = part * kLanes<T>;
    const Vec<T> own_lse = load(lse + lane);
    const Vec<T> mean = load(means + lane);
    for (int key = 0; key < count; ++key) {
      const int64_t at = key * kPanelRows<T> + lane;
      const Vec<T> score = load(scores + at);
      const Vec<T> dweight = load(dweights + at);
      Vec<T> weight = weight_of(score, own_lse);
      Vec<T> dscore = weight * (dweight - mean);
      if (masked) {
        probe += nan_unless_finite(score + dweight);
        weight = select(chunk.rows[key] >> lane, weight, Vec<T>{});
        dscore = select(chunk.rows[key] >> lane, dscore, Vec<T>{});
      }
      store(scores + at, weight);
      store(dweights + at, dscore);
    }
  }
  return !any_nonzero(probe);
}

/// The same for the row path, where every pair exists.
template <class T>
OARLOCK_NOINLINE void differentiate_pairs(const PairBatch& batch, const T* lse, const T* means,
                                          const T* scores, const T* dweights, T* weights,
                                          T* dscores) {
  for (const auto [row, first, count] : batch.segments()) {
    for (int pair = first; pair < first + count; pair += kLanes<T>) {
      const Vec<T> weight = weight_of(load(scores + pair), splat(lse[row]));
      store(weights + pair, weight);
      store(dscores + pair, weight * (load(dweights + pair) - means[row]));
    }
  }
}

OARLOCK_END_TARGET
