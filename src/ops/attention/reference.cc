// Attention as it is defined: one row at a time, summed in double.
#include "ops/attention/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "base/parallel.h"
#include "core/layout.h"
#include "core/pattern/places.h"
#include "ops/attention/coarse_lse.h"
#include "ops/attention/problem.h"

namespace oarlock::attention {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

struct Row {
  int64_t batch, head, kv_head, query;
};

struct ScoredKey {
  int64_t key;
  double score;
  int64_t place;  ///< in the bias
  double slope;   ///< of the soft cap
  double gain;    ///< from dropout
};

/// In rising order, and before key_range or key_mask hides any.
std::vector<int64_t> keys_of_pattern(const Geometry& in, Row row) {
  const int64_t line = in.pattern_head(row.batch, row.head) * in.queries + row.query;
  std::vector<int64_t> keys;
  for (const KeyRun run : PatternStorage::of(*in.pattern).row(line)) {
    for (int64_t key = run.start; key <= run.last(); key += run.step) {
      keys.push_back(key);
    }
  }
  return keys;
}

std::vector<int64_t> keys_of_indices(const Geometry& in, const Selection& selection, Row row) {
  const TensorView& indices = selection.indices;
  const int64_t list = row.head / (in.heads / indices.shape()[1]);
  const int64_t start = selection.start(row.batch, list, row.query);
  std::set<int64_t> blocks;
  for (int64_t place = 0; place < indices.shape()[3]; ++place) {
    const int64_t block = index_at(indices, start + place * indices.strides()[3]);
    if (block >= selection.blocks) selection.refuse(row.batch, list, row.query, place, block);
    if (block >= 0) blocks.insert(block);
  }
  std::vector<int64_t> keys;
  for (const int64_t block : blocks) {
    const int64_t end = std::min((block + 1) * selection.block_size, in.keys);
    for (int64_t key = block * selection.block_size; key < end; ++key) {
      keys.push_back(key);
    }
  }
  return keys;
}

std::vector<int64_t> keys_of(const Geometry& in, Row row, KeyRange range) {
  if (in.pattern != nullptr) return keys_of_pattern(in, row);
  if (in.selection) return keys_of_indices(in, *in.selection, row);
  std::vector<int64_t> keys(range.end - range.first);
  std::iota(keys.begin(), keys.end(), range.first);
  return keys;
}

int64_t first_place_in_bias(const Geometry& in, Row row) {
  if (in.pattern == nullptr) return 0;
  const PatternStorage& pattern = PatternStorage::of(*in.pattern);
  const int64_t head = in.pattern_head(row.batch, row.head);
  return RowPlaces(pattern, pairs_before_runs(pattern), head, row.query).first();
}

template <class T>
std::vector<ScoredKey> score_row(const Inputs<T>& in, Row row) {
  const auto [b, h, kv, i] = row;
  const KeyFilter filter = in.key_filter(b);
  const KeyRange range = in.key_range(b, i);
  const Draws draws(in.seed, b);
  const uint32_t query_word = draws.query_word(h, static_cast<int32_t>(i));
  int64_t next_place = first_place_in_bias(in, row);
  std::vector<ScoredKey> scored;
  for (const int64_t j : keys_of(in, row, range)) {
    const int64_t place = next_place++;
    if (!range.holds(static_cast<int32_t>(j)) || !filter.keeps(j)) continue;
    double dot = 0;
    for (int d = 0; d < in.head_size; ++d) {
      dot += static_cast<double>(in.q.at(b, h, i, d)) * in.k.at(b, kv, j, d);
    }
    double score = dot * in.scale;
    const double slope = in.softcap ? std::pow(std::cosh(score / *in.softcap), -2) : 1;
    if (in.softcap) score = *in.softcap * std::tanh(score / *in.softcap);
    if (in.bias) score += in.bias->at(b, h, place);
    if (const auto& table = in.relative_bias) {
      score += table->at(h, table->entry_of(static_cast<int32_t>(i), static_cast<int32_t>(j)));
    }
    const bool is_kept = draws.draw(query_word, static_cast<int32_t>(j)) >= in.dropout.least_kept;
    scored.push_back({j, score, place, slope, is_kept ? in.dropout.gain : 0});
  }
  return scored;
}

/// Visits the rows that attend to one head of keys and values.
template <class Visit>
void for_each_row(const Geometry& in, int64_t batch, int64_t kv_head, Visit visit) {
  for (int64_t head = kv_head * in.heads_per_kv; head < (kv_head + 1) * in.heads_per_kv; ++head) {
    for (int64_t query = 0; query < in.queries; ++query) {
      stop_if_interrupted();
      visit(Row{batch, head, kv_head, query});
    }
  }
}

template <class T>
void store_row(const double* sums, int count, T* row) {
  std::transform(sums, sums + count, row, rounded_to<T>);
}

struct Softmax {
  double top = std::numeric_limits<double>::lowest();
  /// Of exp(score - top).
  double total = 0;
};

Softmax softmax_of(const std::vector<ScoredKey>& scored) {
  Softmax softmax;
  for (const ScoredKey& pair : scored) {
    softmax.top = std::max(softmax.top, pair.score);
  }
  for (const ScoredKey& pair : scored) {
    softmax.total += std::exp(pair.score - softmax.top);
  }
  return softmax;
}

/// The softmax that the backward pass takes a row to have had.
template <class T>
Softmax softmax_behind(SumOf<T> lse, const std::vector<ScoredKey>& scored) {
  using Sum = SumOf<T>;
  if (is_coarse<T>(lse)) {
    const Softmax own = softmax_of(scored);
    const auto log_total = static_cast<Sum>(std::log(own.total));
    if (own.total > 0 && recount_explains(lse, static_cast<Sum>(own.top), log_total)) return own;
  }
  return {lse, 1};
}

template <class T>
void forward_row(const ForwardProblem<T>& p, Row row) {
  const auto [b, h, kv, i] = row;
  const std::vector<ScoredKey> scored = score_row(p, row);
  const auto [top, total] = softmax_of(scored);
  std::vector<double> out(p.value_size);
  for (const ScoredKey& pair : scored) {
    const double weight = total == 0 ? 0 : std::exp(pair.score - top) / total * pair.gain;
    for (int d = 0; d < p.value_size; ++d) {
      out[d] += weight * p.v.at(b, kv, pair.key, d);
    }
  }
  store_row(out.data(), p.value_size, p.out.row(b, h, i));
  p.lse.at(b, h, i) = static_cast<SumOf<T>>(top + std::log(total));
}

template <class T>
void forward(Call& call) {
  const ForwardProblem<T> p(call);
  for (int64_t unit = 0; unit < p.batches * p.kv_heads; ++unit) {
    for_each_row(p, unit / p.kv_heads, unit % p.kv_heads, [&](Row row) { forward_row(p, row); });
  }
}

template <class T>
void backward_row(const BackwardProblem<T>& p, Row row, double* dk, double* dv, double* dbias,
                  double* dtable) {
  const auto [b, h, kv, i] = row;
  const std::vector<ScoredKey> scored = score_row(p, row);
  const auto [top, total] = softmax_behind<T>(p.lse.at(b, h, i), scored);
  double mean = p.grad_lse ? -p.grad_lse->at(b, h, i) : 0;
  for (int d = 0; d < p.value_size; ++d) {
    mean += static_cast<double>(p.grad.at(b, h, i, d)) * p.out.at(b, h, i, d);
  }
  std::vector<double> dq(p.head_size);
  for (const auto [j, score, place, slope, gain] : scored) {
    // A rounded lse can fall below a score, but no weight is above 1.
    const double weight = top == kNever ? 0 : std::exp(std::min(score - top, 0.0)) / total;
    double dweight = 0;
    for (int d = 0; d < p.value_size; ++d) {
      dweight += static_cast<double>(p.grad.at(b, h, i, d)) * p.v.at(b, kv, j, d);
      dv[j * p.value_size + d] += weight * gain * p.grad.at(b, h, i, d);
    }
    const double dscore = weight * (dweight * gain - mean);
    if (dbias != nullptr) dbias[place] += dscore;
    if (const auto& table = p.relative_bias) {
      const int32_t entry = table->entry_of(static_cast<int32_t>(i), static_cast<int32_t>(j));
      dtable[entry - table->first_entry] += dscore;
    }
    const double ddot = dscore * slope * p.scale;
    for (int d = 0; d < p.head_size; ++d) {
      dq[d] += ddot * p.k.at(b, kv, j, d);
      dk[j * p.head_size + d] += ddot * p.q.at(b, h, i, d);
    }
  }
  store_row(dq.data(), p.head_size, p.dq.row(b, h, i));
}

template <class T>
void backward(Call& call) {
  const BackwardProblem<T> p(call);
  const Dims bias_shape = p.dbias ? p.dbias->shape() : Dims{0};
  const Dims steps = broadcast_strides(bias_shape, row_major_strides(bias_shape), 3);
  std::vector<double> dbias(element_count(bias_shape));
  const int64_t reach = p.relative_bias ? p.relative_bias->reach() : 0;
  std::vector<double> dtables(p.heads * reach);
  for (int64_t unit = 0; unit < p.batches * p.kv_heads; ++unit) {
    const int64_t b = unit / p.kv_heads;
    const int64_t kv = unit % p.kv_heads;
    std::vector<double> dk(p.keys * p.head_size);
    std::vector<double> dv(p.keys * p.value_size);
    for_each_row(p, b, kv, [&](Row row) {
      double* own_dbias = dbias.empty() ? nullptr : &dbias[b * steps[0] + row.head * steps[1]];
      backward_row(p, row, dk.data(), dv.data(), own_dbias, dtables.data() + row.head * reach);
    });
    for (int64_t j = 0; j < p.keys; ++j) {
      store_row(dk.data() + j * p.head_size, p.head_size, p.dk.row(b, kv, j));
      store_row(dv.data() + j * p.value_size, p.value_size, p.dv.row(b, kv, j));
    }
  }
  if (p.relative_bias && p.drelative_bias) {
    p.relative_bias->write_gradient(dtables, 1, *p.drelative_bias);
  }
  for (int64_t flat = 0; p.dbias && flat < std::ssize(dbias); ++flat) {
    const int64_t at = offset_of(flat, bias_shape, p.dbias->strides());
    p.dbias->template data<T>()[at] = rounded_to<T>(dbias[flat]);
  }
}

}  // namespace

void reference_forward(Call& call) {
  visit_float(call.dtype, [&]<class T>(T) { forward<T>(call); });
}

void reference_backward(Call& call) {
  visit_float(call.dtype, [&]<class T>(T) { backward<T>(call); });
}

}  // namespace oarlock::attention
