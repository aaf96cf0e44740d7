// attention_weights as it is defined: one row at a time, in double.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/parallel.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "ops/attention/weights_problem.h"
#include "ops/kit/results.h"

namespace oarlock::attention {
namespace {

struct WeightedPair {
  int64_t key;
  int64_t place;
  double weight;
  double slope;  ///< of the soft cap
};

/// Any float input, as a row-major one of doubles.
struct Doubles : Tensor, Heads<double> {
  explicit Doubles(const Tensor& own) : Tensor(own), Heads<double>(own) {}
  Doubles(const Call& call, const char* name) : Doubles(converted(call.input(name), kFloat64)) {}
};

class PlainWeights : public WeightsProblem {
 public:
  explicit PlainWeights(const Call& call) : WeightsProblem(call), q(call, "q"), k(call, "k") {
    if (bias != nullptr) own_bias_.emplace(call, "bias");
  }

  /// Calls visit(batch, head, query, the row's pairs).
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    for (int64_t row = 0; row < batches * heads * queries; ++row) {
      stop_if_interrupted();
      const int64_t batch = row / queries / heads;
      const int64_t head = row / queries % heads;
      visit(batch, head, row % queries, weigh(batch, head, row % queries));
    }
  }

  [[nodiscard]] int32_t entry_of(int64_t query, int64_t key) const {
    return relative_bias.value().entry_of(static_cast<int32_t>(query), static_cast<int32_t>(key));
  }

  Doubles q;
  Doubles k;

 private:
  [[nodiscard]] std::vector<WeightedPair> weigh(int64_t b, int64_t h, int64_t i) const {
    ListedPairs listed;
    list_row(b, h, i, first_place(b, h, i), listed);
    std::vector<WeightedPair> row;
    double top = std::numeric_limits<double>::lowest();
    for (int64_t pair = 0; pair < listed.count; ++pair) {
      const int64_t j = listed.keys[pair];
      double score = 0;
      for (int64_t d = 0; d < head_size; ++d) {
        score += q.at(b, h, i, d) * k.at(b, h / heads_per_kv, j, d);
      }
      score *= scale;
      const double slope = softcap ? std::pow(std::cosh(score / *softcap), -2) : 1;
      if (softcap) score = *softcap * std::tanh(score / *softcap);
      if (own_bias_) score += own_bias_->at(b, h, listed.places[pair]);
      if (relative_bias) score += relative_bias->at(h, entry_of(i, j));
      row.push_back({j, listed.places[pair], score, slope});
      top = std::max(top, score);
    }
    double total = 0;
    for (WeightedPair& pair : row) {
      total += pair.weight = std::exp(pair.weight - top);
    }
    for (WeightedPair& pair : row) {
      if (total != 0) pair.weight /= total;
    }
    return row;
  }

  std::optional<Doubles> own_bias_;
};

}  // namespace

void reference_weights(Call& call) {
  const PlainWeights in(call);
  const Doubles weights(zeros(kFloat64, {in.batches, in.heads, in.pairs}));
  in.for_each_row([&](int64_t b, int64_t h, int64_t, const std::vector<WeightedPair>& row) {
    for (const WeightedPair& pair : row) {
      weights.at(b, h, pair.place) = pair.weight;
    }
  });
  write_rounded(call, "weights", weights.values<double>());
}

void reference_weights_backward(Call& call) {
  const PlainWeights in(call);
  const Doubles grad(call, "grad");
  const Doubles dq(zeros(kFloat64, in.q.shape()));
  const Doubles dk(zeros(kFloat64, in.k.shape()));
  const Tensor dbias =
      zeros(kFloat64, in.bias != nullptr ? call.result("dbias").type.shape : Dims{0});
  const Dims steps = broadcast_strides(dbias.shape(), dbias.strides(), 3);
  const int64_t reach = in.relative_bias ? in.relative_bias->reach() : 0;
  std::vector<double> dtables(in.heads * reach);
  in.for_each_row([&](int64_t b, int64_t h, int64_t i, const std::vector<WeightedPair>& row) {
    double mean = 0;
    for (const WeightedPair& pair : row) {
      mean += pair.weight * grad.at(b, h, pair.place);
    }
    const int64_t kv = h / in.heads_per_kv;
    for (const auto [j, place, weight, slope] : row) {
      const double dscore = weight * (grad.at(b, h, place) - mean);
      if (in.bias != nullptr) dbias.data<double>()[b * steps[0] + h * steps[1] + place] += dscore;
      if (in.relative_bias) {
        dtables[h * reach + in.entry_of(i, j) - in.relative_bias->first_entry] += dscore;
      }
      for (int64_t d = 0; d < in.head_size; ++d) {
        dq.at(b, h, i, d) += dscore * slope * in.scale * in.k.at(b, kv, j, d);
        dk.at(b, kv, j, d) += dscore * slope * in.scale * in.q.at(b, h, i, d);
      }
    }
  });
  write_rounded(call, "dq", dq.values<double>());
  write_rounded(call, "dk", dk.values<double>());
  write_rounded(call, "dbias", dbias.values<double>());
  if (in.relative_bias) in.relative_bias->write_gradient(dtables, 1, call.output("drelative_bias"));
}

}  // namespace oarlock::attention
