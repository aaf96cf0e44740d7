// Edge attention as it is defined: one edge and one head at a time, in double.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/parallel.h"
#include "core/numbers.h"
#include "ops/edge_attention/problem.h"
#include "ops/kit/results.h"

namespace oarlock::graphs {
namespace {

/// Row-major. It is empty for an input that was left out.
using Numbers = std::vector<double>;

Numbers numbers_of(const Call& call, const char* name) {
  const TensorView* given = call.optional_input(name);
  if (given == nullptr) return {};
  const Tensor copy = converted(*given, kFloat64);
  return {copy.data<double>(), copy.data<double>() + copy.size()};
}

/// An edge in one head. The last three count through the heads.
struct Link {
  int64_t edge, head, weight, source, target;
};

struct Operands : Geometry {
  explicit Operands(const Call& call)
      : Geometry(call),
        ends(call),
        q(numbers_of(call, "q")),
        k(numbers_of(call, "k")),
        v(numbers_of(call, "v")),
        score_vector(numbers_of(call, "score_vector")),
        edge_features(numbers_of(call, "edge_features")),
        key_map(numbers_of(call, "key_map")),
        value_map(numbers_of(call, "value_map")),
        gains(numbers_of(call, "gains")) {}

  template <class Visit>
  void for_each_link(const Visit& visit) const {
    for (int64_t edge = 0; edge < edges; ++edge) {
      stop_if_interrupted();
      const int64_t source = ends.sources.data<int32_t>()[edge];
      const int64_t target = ends.targets.data<int32_t>()[edge];
      for (int64_t head = 0; target < targets && head < heads; ++head) {
        visit(Link{edge, head, edge * heads + head, source * heads + head, target * heads + head});
      }
    }
  }

  /// Calls `visit` with the places of each feature and of what a map multiplies it by.
  template <class Visit>
  void for_each_feature(const Numbers& map, Link link, int64_t width, int64_t column,
                        const Visit& visit) const {
    for (int64_t feature = 0; !map.empty() && feature < features; ++feature) {
      visit(link.edge * features + feature, (feature * heads + link.head) * width + column);
    }
  }

  [[nodiscard]] double mapped(const Numbers& rows, const Numbers& map, Link link, int64_t width,
                              int64_t column) const {
    double sum = rows[link.source * width + column];
    for_each_feature(map, link, width, column,
                     [&](int64_t own, int64_t in_map) { sum += edge_features[own] * map[in_map]; });
    return sum;
  }
  [[nodiscard]] double key(Link link, int64_t d) const {
    return mapped(k, key_map, link, head_size, d);
  }
  [[nodiscard]] double value(Link link, int64_t d) const {
    return mapped(v, value_map, link, value_size, d);
  }
  [[nodiscard]] double query(Link link, int64_t d) const { return q[link.target * head_size + d]; }
  [[nodiscard]] double gain(Link link) const { return gains.empty() ? 1 : gains[link.weight]; }
  [[nodiscard]] double slope_at(double x) const { return x > 0 ? 1 : negative_slope; }

  [[nodiscard]] double score(Link link) const {
    double sum = 0;
    for (int64_t d = 0; d < head_size; ++d) {
      const double both = query(link, d) + key(link, d);
      sum += is_additive ? score_vector[link.head * head_size + d] * both * slope_at(both)
                         : query(link, d) * key(link, d);
    }
    return sum * scale;
  }

  Edges ends;
  Numbers q, k, v, score_vector, edge_features, key_map, value_map, gains;
};

}  // namespace

void reference_forward(Call& call) {
  const Operands in(call);
  Numbers weights(in.edges * in.heads);
  Numbers tops(in.targets * in.heads, std::numeric_limits<double>::lowest());
  Numbers totals(tops.size());
  Numbers out(tops.size() * in.value_size);
  in.for_each_link([&](Link link) {
    weights[link.weight] = in.score(link);
    tops[link.target] = std::max(tops[link.target], weights[link.weight]);
  });
  in.for_each_link([&](Link link) {
    weights[link.weight] = std::exp(weights[link.weight] - tops[link.target]);
    totals[link.target] += weights[link.weight];
  });
  in.for_each_link([&](Link link) {
    if (totals[link.target] != 0) weights[link.weight] /= totals[link.target];
    for (int64_t d = 0; d < in.value_size; ++d) {
      out[link.target * in.value_size + d] +=
          weights[link.weight] * in.gain(link) * in.value(link, d);
    }
  });
  write_rounded(call, "out", out);
  write_rounded(call, "weights", weights);
}

void reference_backward(Call& call) {
  const Operands in(call);
  const Numbers grad = numbers_of(call, "grad");
  const Numbers weights = numbers_of(call, "weights");
  Numbers dweights = numbers_of(call, "grad_weights");
  dweights.resize(weights.size());
  Numbers means(in.targets * in.heads);
  Numbers dq(in.q.size());
  Numbers dk(in.k.size());
  Numbers dv(in.v.size());
  Numbers dscore_vector(in.score_vector.size());
  Numbers dfeatures(in.edge_features.size());
  Numbers dkey_map(in.key_map.size());
  Numbers dvalue_map(in.value_map.size());
  Numbers dgains(weights.size());
  const auto through_map = [&](const Numbers& map, Numbers& dmap, Link link, int64_t width,
                               int64_t d, double term) {
    in.for_each_feature(map, link, width, d, [&](int64_t own, int64_t in_map) {
      dfeatures[own] += term * map[in_map];
      dmap[in_map] += term * in.edge_features[own];
    });
  };
  in.for_each_link([&](Link link) {
    double dot = 0;
    for (int64_t d = 0; d < in.value_size; ++d) {
      const double own = grad[link.target * in.value_size + d];
      dot += own * in.value(link, d);
      const double dvalue = own * weights[link.weight] * in.gain(link);
      dv[link.source * in.value_size + d] += dvalue;
      through_map(in.value_map, dvalue_map, link, in.value_size, d, dvalue);
    }
    dgains[link.weight] = dot * weights[link.weight];
    dweights[link.weight] += dot * in.gain(link);
    means[link.target] += weights[link.weight] * dweights[link.weight];
  });
  in.for_each_link([&](Link link) {
    const double dscore =
        weights[link.weight] * (dweights[link.weight] - means[link.target]) * in.scale;
    for (int64_t d = 0; d < in.head_size; ++d) {
      double dquery = dscore * in.key(link, d);
      double dkey = dscore * in.query(link, d);
      if (in.is_additive) {
        const double both = in.query(link, d) + in.key(link, d);
        const int64_t column = link.head * in.head_size + d;
        dscore_vector[column] += dscore * in.slope_at(both) * both;
        dquery = dkey = dscore * in.slope_at(both) * in.score_vector[column];
      }
      dq[link.target * in.head_size + d] += dquery;
      dk[link.source * in.head_size + d] += dkey;
      through_map(in.key_map, dkey_map, link, in.head_size, d, dkey);
    }
  });
  write_rounded(call, "dq", dq);
  write_rounded(call, "dk", dk);
  write_rounded(call, "dv", dv);
  write_rounded(call, "dscore_vector", dscore_vector);
  write_rounded(call, "dedge_features", dfeatures);
  write_rounded(call, "dkey_map", dkey_map);
  write_rounded(call, "dvalue_map", dvalue_map);
  write_rounded(call, "dgains", dgains);
}

}  // namespace oarlock::graphs
