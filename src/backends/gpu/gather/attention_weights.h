// attention_weights. A thread has one pair, one row or one number of a gradient.
#pragma once

#include <cmath>
#include <limits>

#include "backends/gpu/attention/starting.h"
#include "backends/gpu/gather/numbers.h"

namespace oarlock::gpu::gather {

/// All the heads' pairs. An item is a place in [B, H, nnz].
template <class Sum>
struct WeightedPairs {
  [[nodiscard]] OARLOCK_DEVICE Strided<int64_t> items_of(int64_t row) const {
    return {bounds[2 * row], bounds[2 * row + 1], 1};
  }
  /// Counted through all the heads of q, and of k.
  [[nodiscard]] OARLOCK_DEVICE int64_t query_row(int64_t item) const {
    return item / pairs * queries + query_of[item];
  }
  [[nodiscard]] OARLOCK_DEVICE int64_t key_row(int64_t item) const {
    return item / pairs / group * keys + key_of[item];
  }
  [[nodiscard]] OARLOCK_DEVICE bool counts(int64_t item) const { return key_of[item] >= 0; }
  [[nodiscard]] OARLOCK_DEVICE int64_t entry_of(int64_t item) const {
    return table.entry_of(query_of[item], key_of[item]);
  }

  Numbers<Sum> q, k;
  int64_t rows, heads, group, queries, keys, head_size, pairs, items;
  Sum scale;
  attention::Table<Sum> table;
  /// Each row's first item, and its end.
  int64_t* bounds;
  int32_t* query_of;
  /// Negative for a pair that is hidden, or past its head's last.
  int32_t* key_of;
  Sum* weights;
  /// Of the soft cap. Null without one.
  Sum* slopes;
};

template <class Sum>
void list_pairs(const Call& call, const WeightedPairs<Sum>& all) {
  const Shape shape = call.pattern("pattern").shape();
  const int64_t own_heads = shape.size() > 2 ? shape[shape.size() - 3] : 1;
  const bool has_batch = shape.size() > 3 && shape[0] > 1;
  const attention::Places pattern = attention::places_of_pattern(call, /*has_bias=*/true);
  const attention::KeyMask mask = attention::key_mask_of(call);
  const attention::GivenRanges ranges = attention::given_ranges_of(call, /*is_causal=*/false);
  call.fill(all.key_of, 0xff, all.items * int64_t{sizeof(int32_t)});
  call.for_each(all.rows, [=] __device__(int64_t row) {
    const auto query = static_cast<int32_t>(row % all.queries);
    const int64_t head = row / all.queries % all.heads;
    const int64_t batch = row / all.queries / all.heads;
    const int64_t line =
        ((has_batch ? batch * own_heads : 0) + head / (all.heads / own_heads)) * all.queries +
        query;
    const attention::Range range = ranges.of(batch, query);
    const int64_t first = pattern.offsets[line];
    const int64_t end = pattern.offsets[line + 1];
    int64_t item = row / all.queries * all.pairs + (first < end ? pattern.pairs_before[first] : 0);
    all.bounds[2 * row] = item;
    OARLOCK_ROLLED
    for (int64_t place = first; place < end; ++place) {
      const auto run = pattern.runs[place];
      OARLOCK_ROLLED
      for (int32_t step = 0; step < run.count; ++step, ++item) {
        const int32_t key = run.start + step * run.step;
        const bool is_hidden = mask.flags != nullptr && mask.flags[batch * mask.stride + key] == 0;
        all.query_of[item] = query;
        if (range.holds(key) && !is_hidden) all.key_of[item] = key;
      }
    }
    all.bounds[2 * row + 1] = item;
  });
}

template <class Sum>
void weigh_pairs(const Call& call, const WeightedPairs<Sum>& all) {
  const Numbers<Sum> bias = input_of<Sum>(call, "bias");
  const auto cap = static_cast<Sum>(std::clamp<double>(call.attribute_or("softcap", 1.0),
                                                       std::numeric_limits<Sum>::min(),
                                                       std::numeric_limits<Sum>::max()));
  call.for_each(all.items, [=] __device__(int64_t item) {
    all.weights[item] = 0;
    if (!all.counts(item)) return;
    const int64_t query = all.query_row(item) * all.head_size;
    const int64_t key = all.key_row(item) * all.head_size;
    Sum score = 0;
    OARLOCK_ROLLED
    for (int64_t d = 0; d < all.head_size; ++d) {
      score = multiply_add(all.q[query + d], all.k[key + d], score);
    }
    score *= all.scale;
    if (all.slopes != nullptr) {
      const Sum bend = std::cosh(score / cap);
      all.slopes[item] = 1 / (bend * bend);
      score = cap * std::tanh(score / cap);
    }
    if (bias.exists()) score += bias[item];
    if (all.table.values != nullptr) {
      score += all.table.of({0, item / all.pairs % all.heads})[all.entry_of(item)];
    }
    all.weights[item] = score;
  });
  call.for_each(all.rows, [=] __device__(int64_t row) {
    take_softmax<Sum>([&](const auto& visit) {
      OARLOCK_ROLLED
      for (const int64_t item : all.items_of(row)) {
        if (all.counts(item)) visit(all.weights[item]);
      }
    });
  });
}

/// `like_weights` is [B, H, nnz], and is not empty.
template <class T>
WeightedPairs<SumOf<T>> weighted_pairs(const Call& call, const AnyView& like_weights) {
  using Sum = SumOf<T>;
  const AnyView q = call.input("q");
  const int64_t items = like_weights.size();
  const int64_t rows = q.shape(0) * q.shape(1) * q.shape(2);
  const double scale = call.attribute_or("scale", 1 / std::sqrt(larger<int64_t>(q.shape(3), 1)));
  const WeightedPairs<Sum> all{
      .q = input_of<Sum>(call, "q"),
      .k = input_of<Sum>(call, "k"),
      .rows = rows,
      .heads = q.shape(1),
      .group = q.shape(1) / call.input("k").shape(1),
      .queries = q.shape(2),
      .keys = call.input("k").shape(2),
      .head_size = q.shape(3),
      .pairs = like_weights.shape(2),
      .items = items,
      .scale = static_cast<Sum>(scale),
      .table = call.has("relative_bias") ? attention::table_of<T>(call) : attention::Table<Sum>{},
      .bounds = call.room<int64_t>(2 * rows),
      .query_of = call.room<int32_t>(items),
      .key_of = call.room<int32_t>(items),
      .weights = call.room<Sum>(items),
      .slopes = call.has("softcap") ? call.room<Sum>(items) : nullptr};
  list_pairs(call, all);
  weigh_pairs(call, all);
  return all;
}

template <class Sum>
void write_weights(const Call& call, const WeightedPairs<Sum>& all) {
  const Numbers<Sum> out = output_of<Sum>(call, "weights");
  call.for_each(all.items, [=] __device__(int64_t item) { out.set(item, all.weights[item]); });
}

/// `all` has the scores' gradients in the place of the weights, in these three.
template <class Sum>
void find_dbias(const Call& call, const WeightedPairs<Sum>& all) {
  const AnyView dbias = call.output("dbias");
  const Numbers<Sum> out = output_of<Sum>(call, "dbias");
  const int64_t batches = all.items / all.pairs / all.heads;
  const int64_t own_batches = dbias.rank() > 2 ? dbias.shape(0) : 1;
  const int64_t own_heads = dbias.rank() > 1 ? dbias.shape(-2) : 1;
  call.for_each(dbias.size(), [=] __device__(int64_t item) {
    double sum = 0;
    OARLOCK_ROLLED
    for (int64_t batch = item / all.pairs / own_heads; batch < batches; batch += own_batches) {
      OARLOCK_ROLLED
      for (int64_t head = item / all.pairs % own_heads; head < all.heads; head += own_heads) {
        sum += all.weights[(batch * all.heads + head) * all.pairs + item % all.pairs];
      }
    }
    out.set(item, sum);
  });
}

template <class Sum>
void find_dtable(const Call& call, const WeightedPairs<Sum>& all) {
  const AnyView dtable = call.output("drelative_bias");
  const int64_t size = dtable.size();
  const int64_t entries = all.table.entries();
  const Indices keys = elementwise::new_indices(call, all.items, size >= INT32_MAX);
  call.for_each(all.items, [=] __device__(int64_t item) {
    const int64_t head = item / all.pairs % (size / entries);
    keys.set(item, all.counts(item) ? head * entries + all.entry_of(item) : size);
  });
  const Groups groups = group_by(call, keys, all.items, size);
  const Numbers<Sum> out = output_of<Sum>(call, "drelative_bias");
  const bool is_float = dtable.dtype() == kFloat32;
  call.for_each(size, [=] __device__(int64_t entry) {
    double sum = 0;
    OARLOCK_ROLLED
    for (const int64_t place : groups.places_of(entry)) {
      sum += all.weights[groups.items[place]];
    }
    is_float ? Numbers<float>{out.data, out.dtype}.set(entry, sum) : out.set(entry, sum);
  });
}

template <class Sum>
void find_dq_and_dk(const Call& call, const WeightedPairs<Sum>& all) {
  const Numbers<Sum> dq = output_of<Sum>(call, "dq");
  const Numbers<Sum> dk = output_of<Sum>(call, "dk");
  const int64_t key_rows = all.rows / all.queries / all.group * all.keys;
  const Indices keys = elementwise::new_indices(call, all.items, key_rows >= INT32_MAX);
  call.for_each(all.items, [=] __device__(int64_t item) {
    keys.set(item, all.counts(item) ? all.key_row(item) : key_rows);
    if (all.counts(item) && all.slopes != nullptr) all.weights[item] *= all.slopes[item];
  });
  call.for_each(all.rows * all.head_size, [=] __device__(int64_t own) {
    double sum = 0;
    OARLOCK_ROLLED
    for (const int64_t item : all.items_of(own / all.head_size)) {
      if (!all.counts(item)) continue;
      sum += all.weights[item] * all.k[keys[item] * all.head_size + own % all.head_size];
    }
    dq.set(own, sum * all.scale);
  });
  const Groups groups = group_by(call, keys, all.items, key_rows);
  call.for_each(key_rows * all.head_size, [=] __device__(int64_t own) {
    double sum = 0;
    OARLOCK_ROLLED
    for (const int64_t place : groups.places_of(own / all.head_size)) {
      const int64_t item = groups.items[place];
      sum += all.weights[item] * all.q[all.query_row(item) * all.head_size + own % all.head_size];
    }
    dk.set(own, sum * all.scale);
  });
}

template <class Sum>
void derive_weights(const Call& call, const WeightedPairs<Sum>& all) {
  const Numbers<Sum> grad = input_of<Sum>(call, "grad");
  call.for_each(all.rows, [=] __device__(int64_t row) {
    double mean = 0;
    OARLOCK_ROLLED
    for (const int64_t item : all.items_of(row)) {
      if (all.counts(item)) mean += all.weights[item] * grad[item];
    }
    OARLOCK_ROLLED
    for (const int64_t item : all.items_of(row)) {
      if (all.counts(item)) all.weights[item] *= grad[item] - static_cast<Sum>(mean);
    }
  });
  if (call.has("dbias")) find_dbias(call, all);
  if (call.has("drelative_bias")) find_dtable(call, all);
  find_dq_and_dk(call, all);
}

template <class T>
void attention_weights(const Call& call) {
  const AnyView weights = call.output("weights");
  if (weights.size() > 0) write_weights(call, weighted_pairs<T>(call, weights));
}

template <class T>
void attention_weights_backward(const Call& call) {
  const AnyView grad = call.input("grad");
  if (grad.size() > 0) return derive_weights(call, weighted_pairs<T>(call, grad));
  for (const char* name : {"dq", "dk", "dbias", "drelative_bias"}) {
    attention::clear_output(call, name);
  }
}

}  // namespace oarlock::gpu::gather
