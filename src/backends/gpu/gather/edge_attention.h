// edge_attention. A thread has one number of a result, and maps the features of each edge that it
// meets.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/gpu/gather/numbers.h"

namespace oarlock::gpu::gather {

/// Each edge's ends. Both are past the last node if the mask leaves it out.
struct Ends {
  int32_t* sources;
  int32_t* targets;
};

/// It waits for the check.
inline Ends checked_ends(const Call& call) {
  const AnyView index = call.input("edge_index");
  const int64_t edges = index.shape(1);
  const int64_t sources = call.input("k").shape(0);
  const int64_t targets = call.input("q").shape(0);
  const Indices given{index.handle(), index.dtype() == kInt64};
  const bool has_mask = call.has("edge_mask");
  const void* mask = has_mask ? call.input("edge_mask").handle() : nullptr;
  const DType of_mask = has_mask ? call.input("edge_mask").dtype() : kBool;
  auto* ends = call.room<int32_t>(2 * edges);
  auto* first_bad = call.on_device(~AtomicWord{0});
  call.for_each(2 * edges, [=] __device__(int64_t item) {
    const int64_t limit = item < edges ? sources : targets;
    const bool counts = !has_mask || load_integer_as<uint64_t>(mask, of_mask, item % edges) != 0;
    if (counts && (given[item] < 0 || given[item] >= limit)) {
      atomicMin(first_bad, static_cast<AtomicWord>(item));
    }
    ends[item] = static_cast<int32_t>(counts ? given[item] : limit);
  });
  const auto bad = static_cast<int64_t>(call.download(first_bad));
  if (bad < 0) return {ends, ends + edges};
  const int64_t value = given.is_wide ? call.download(given.as<int64_t>() + bad)
                                      : call.download(given.as<int32_t>() + bad);
  fail("edge_index[", bad / edges, ", ", bad % edges, "] is ", value, ", but there are ",
       bad < edges ? sources : targets, bad < edges ? " source" : " target", " nodes");
}

/// Where a flat place lies in an array of [n, heads, width].
struct Spot {
  int64_t row;
  int64_t head;
  int64_t column;
};

template <class Sum>
struct Edges {
  explicit Edges(const Call& call)
      : ends(checked_ends(call)),
        q(input_of<Sum>(call, "q")),
        k(input_of<Sum>(call, "k")),
        v(input_of<Sum>(call, "v")),
        score_vector(input_of<Sum>(call, "score_vector")),
        features(input_of<Sum>(call, "edge_features")),
        key_map(input_of<Sum>(call, "key_map")),
        value_map(input_of<Sum>(call, "value_map")),
        gains(input_of<Sum>(call, "gains")),
        targets(call.input("q").shape(0)),
        sources(call.input("k").shape(0)),
        count(call.input("edge_index").shape(1)),
        heads(call.input("q").shape(1)),
        head_size(call.input("q").shape(2)),
        value_size(call.input("v").shape(2)),
        width(features.exists() ? call.input("edge_features").shape(1) : 0),
        scale(static_cast<Sum>(call.attribute_or(
            "scale", score_vector.exists() ? 1 : 1 / std::sqrt(std::max<int64_t>(head_size, 1))))),
        negative_slope(static_cast<Sum>(call.attribute<double>("negative_slope"))),
        by_targets(group_by(call, {ends.targets}, count, targets)) {}

  [[nodiscard]] OARLOCK_DEVICE Spot spot_of(int64_t place, int64_t size) const {
    return {place / size / heads, place / size % heads, place % size};
  }
  [[nodiscard]] OARLOCK_DEVICE bool counts(int64_t edge) const {
    return ends.targets[edge] < targets;
  }

  // In these, a spot's row is an edge.

  [[nodiscard]] OARLOCK_DEVICE Sum of_target(const Numbers<Sum>& rows, int64_t size,
                                             Spot at) const {
    return rows[(ends.targets[at.row] * heads + at.head) * size + at.column];
  }
  [[nodiscard]] OARLOCK_DEVICE Sum mapped(const Numbers<Sum>& rows, const Numbers<Sum>& map,
                                          int64_t size, Spot at) const {
    Sum sum = rows[(ends.sources[at.row] * heads + at.head) * size + at.column];
    OARLOCK_ROLLED
    for (int64_t feature = 0; map.exists() && feature < width; ++feature) {
      sum = multiply_add(features[at.row * width + feature],
                         map[(feature * heads + at.head) * size + at.column], sum);
    }
    return sum;
  }
  [[nodiscard]] OARLOCK_DEVICE Sum query(Spot at) const { return of_target(q, head_size, at); }
  [[nodiscard]] OARLOCK_DEVICE Sum key(Spot at) const { return mapped(k, key_map, head_size, at); }
  [[nodiscard]] OARLOCK_DEVICE Sum value(Spot at) const {
    return mapped(v, value_map, value_size, at);
  }
  [[nodiscard]] OARLOCK_DEVICE Sum slope_at(Sum x) const { return x > 0 ? 1 : negative_slope; }
  /// A link is an edge in one head.
  [[nodiscard]] OARLOCK_DEVICE Sum gain(int64_t link) const {
    return gains.exists() ? gains[link] : 1;
  }

  [[nodiscard]] OARLOCK_DEVICE Sum score(int64_t link) const {
    Sum sum = 0;
    OARLOCK_ROLLED
    for (Spot at{link / heads, link % heads, 0}; at.column < head_size; ++at.column) {
      const Sum own = query(at);
      const Sum other = key(at);
      sum += score_vector.exists() ? score_vector[at.head * head_size + at.column] *
                                         ((own + other) * slope_at(own + other))
                                   : own * other;
    }
    return sum * scale;
  }

  /// The sum of term(spot of an edge) over the edges of the node at `own`.
  template <class Term>
  [[nodiscard]] OARLOCK_DEVICE double over_edges(const Groups& groups, Spot own,
                                                 const Term& term) const {
    double sum = 0;
    OARLOCK_ROLLED
    for (const int64_t place : groups.places_of(own.row)) {
      sum += term(Spot{groups.items[place], own.head, own.column});
    }
    return sum;
  }

  Ends ends;
  Numbers<Sum> q, k, v, score_vector, features, key_map, value_map, gains;
  int64_t targets, sources, count, heads, head_size, value_size;
  /// Of the features.
  int64_t width;
  Sum scale;
  Sum negative_slope;
  Groups by_targets;
};

template <class Sum>
void attend_along_edges(const Call& call) {
  const Edges<Sum> in(call);
  Sum* weights = call.output<Sum>("weights").data();
  const Numbers<Sum> out = output_of<Sum>(call, "out");
  call.for_each(in.count * in.heads, [=] __device__(int64_t link) {
    weights[link] = in.counts(link / in.heads) ? in.score(link) : 0;
  });
  call.for_each(in.targets * in.heads, [=] __device__(int64_t item) {
    take_softmax<Sum>([&](const auto& visit) {
      OARLOCK_ROLLED
      for (const int64_t place : in.by_targets.places_of(item / in.heads)) {
        visit(weights[in.by_targets.items[place] * in.heads + item % in.heads]);
      }
    });
  });
  call.for_each(call.output("out").size(), [=] __device__(int64_t item) {
    out.set(item, in.over_edges(in.by_targets, in.spot_of(item, in.value_size), [&](Spot at) {
      const int64_t link = at.row * in.heads + at.head;
      return weights[link] * in.gain(link) * in.value(at);
    }));
  });
}

/// What each edge adds to the gradients.
template <class Sum>
struct EdgeTerms {
  [[nodiscard]] OARLOCK_DEVICE Sum dscore(Spot at) const {
    return dscores[at.row * in.heads + at.head];
  }
  [[nodiscard]] OARLOCK_DEVICE Sum dvalue(Spot at) const {
    const int64_t link = at.row * in.heads + at.head;
    return weights[link] * in.gain(link) * in.of_target(grad, in.value_size, at);
  }
  [[nodiscard]] OARLOCK_DEVICE Sum dkey(Spot at) const {
    if (!in.score_vector.exists()) return dscore(at) * in.query(at);
    return dscore(at) * in.slope_at(in.query(at) + in.key(at)) *
           in.score_vector[at.head * in.head_size + at.column];
  }
  [[nodiscard]] OARLOCK_DEVICE Sum dquery(Spot at) const {
    return in.score_vector.exists() ? dkey(at) : dscore(at) * in.key(at);
  }
  [[nodiscard]] OARLOCK_DEVICE Sum dvector(Spot at) const {
    const Sum both = in.query(at) + in.key(at);
    return dscore(at) * in.slope_at(both) * both;
  }

  Edges<Sum> in;
  Numbers<Sum> grad;
  const Sum* weights;
  Sum* dscores;
};

template <class Sum>
void find_dscores(const Call& call, const EdgeTerms<Sum>& terms) {
  const Numbers<Sum> grad_weights = input_of<Sum>(call, "grad_weights");
  const Numbers<Sum> dgains = output_of<Sum>(call, "dgains");
  call.for_each(terms.in.count * terms.in.heads, [=] __device__(int64_t link) {
    const Edges<Sum>& in = terms.in;
    const bool counts = in.counts(link / in.heads);
    Sum dot = 0;
    OARLOCK_ROLLED
    for (Spot at{link / in.heads, link % in.heads, 0}; counts && at.column < in.value_size;
         ++at.column) {
      dot = multiply_add(in.of_target(terms.grad, in.value_size, at), in.value(at), dot);
    }
    if (dgains.exists()) dgains.set(link, counts ? dot * terms.weights[link] : 0);
    terms.dscores[link] = dot * in.gain(link) + (grad_weights.exists() ? grad_weights[link] : 0);
  });
  call.for_each(terms.in.targets * terms.in.heads, [=] __device__(int64_t item) {
    const Edges<Sum>& in = terms.in;
    const Spot own = in.spot_of(item, 1);
    const auto mean = static_cast<Sum>(in.over_edges(in.by_targets, own, [&](Spot at) {
      return terms.weights[at.row * in.heads + at.head] * terms.dscore(at);
    }));
    OARLOCK_ROLLED
    for (const int64_t place : in.by_targets.places_of(own.row)) {
      const int64_t link = in.by_targets.items[place] * in.heads + own.head;
      terms.dscores[link] = terms.weights[link] * (terms.dscores[link] - mean) * in.scale;
    }
  });
}

enum class Shared { kVector, kKeyMap, kValueMap };

/// The gradient of what all the edges share. Each lot of edges has its own sums at first.
template <class Sum>
void find_shared_gradient(const Call& call, const EdgeTerms<Sum>& terms, Shared which,
                          const char* output) {
  constexpr int64_t kMostSums = 1 << 22;
  constexpr int64_t kFewestEdges = 64;
  if (!call.has(output) || call.output(output).size() == 0) return;
  const Numbers<Sum> out = output_of<Sum>(call, output);
  const int64_t size = call.output(output).size();
  const int64_t columns = call.output(output).shape(-1);
  const int64_t across = terms.in.heads * columns;
  const int64_t lots =
      std::max<int64_t>(std::min(terms.in.count / kFewestEdges, kMostSums / size), 1);
  auto* sums = call.room<double>(lots * size);
  call.fill(sums, 0, lots * size * int64_t{sizeof(double)});
  call.for_each(lots * across, [=] __device__(int64_t item) {
    const Edges<Sum>& in = terms.in;
    Spot at = in.spot_of(item, columns);
    double* own = sums + at.row * size + item % across;
    const int64_t end = in.count * (at.row + 1) / lots;
    OARLOCK_ROLLED
    for (at.row = in.count * at.row / lots; at.row < end; ++at.row) {
      if (!in.counts(at.row)) continue;
      if (which == Shared::kVector) {
        *own += terms.dvector(at);
        continue;
      }
      const Sum term = which == Shared::kKeyMap ? terms.dkey(at) : terms.dvalue(at);
      OARLOCK_ROLLED
      for (int64_t feature = 0; feature < in.width; ++feature) {
        own[feature * across] += term * in.features[at.row * in.width + feature];
      }
    }
  });
  call.for_each(size, [=] __device__(int64_t item) {
    double sum = 0;
    OARLOCK_ROLLED
    for (int64_t lot = 0; lot < lots; ++lot) {
      sum += sums[lot * size + item];
    }
    out.set(item, sum);
  });
}

template <class Sum>
void find_dfeatures(const Call& call, const EdgeTerms<Sum>& terms) {
  if (!call.has("dedge_features")) return;
  const Numbers<Sum> out = output_of<Sum>(call, "dedge_features");
  call.for_each(terms.in.count * terms.in.width, [=] __device__(int64_t item) {
    const Edges<Sum>& in = terms.in;
    const int64_t edge = item / in.width;
    double sum = 0;
    OARLOCK_ROLLED
    for (int64_t head = 0; in.counts(edge) && head < in.heads; ++head) {
      const int64_t row = item % in.width * in.heads + head;
      OARLOCK_ROLLED
      for (int64_t d = 0; in.key_map.exists() && d < in.head_size; ++d) {
        sum += terms.dkey({edge, head, d}) * in.key_map[row * in.head_size + d];
      }
      OARLOCK_ROLLED
      for (int64_t d = 0; in.value_map.exists() && d < in.value_size; ++d) {
        sum += terms.dvalue({edge, head, d}) * in.value_map[row * in.value_size + d];
      }
    }
    out.set(item, sum);
  });
}

template <class Sum>
void derive_along_edges(const Call& call) {
  const Edges<Sum> in(call);
  const EdgeTerms<Sum> terms{in, input_of<Sum>(call, "grad"), call.input<Sum>("weights").data(),
                             call.room<Sum>(in.count * in.heads)};
  find_dscores(call, terms);
  const Groups by_sources = group_by(call, {in.ends.sources}, in.count, in.sources);
  const Numbers<Sum> dq = output_of<Sum>(call, "dq");
  const Numbers<Sum> dk = output_of<Sum>(call, "dk");
  const Numbers<Sum> dv = output_of<Sum>(call, "dv");
  call.for_each(call.output("dq").size(), [=] __device__(int64_t item) {
    const Spot own = terms.in.spot_of(item, terms.in.head_size);
    dq.set(item, terms.in.over_edges(terms.in.by_targets, own,
                                     [&](Spot at) { return terms.dquery(at); }));
  });
  call.for_each(call.output("dk").size(), [=] __device__(int64_t item) {
    const Spot own = terms.in.spot_of(item, terms.in.head_size);
    dk.set(item, terms.in.over_edges(by_sources, own, [&](Spot at) { return terms.dkey(at); }));
  });
  call.for_each(call.output("dv").size(), [=] __device__(int64_t item) {
    const Spot own = terms.in.spot_of(item, terms.in.value_size);
    dv.set(item, terms.in.over_edges(by_sources, own, [&](Spot at) { return terms.dvalue(at); }));
  });
  find_shared_gradient(call, terms, Shared::kVector, "dscore_vector");
  find_shared_gradient(call, terms, Shared::kKeyMap, "dkey_map");
  find_shared_gradient(call, terms, Shared::kValueMap, "dvalue_map");
  find_dfeatures(call, terms);
}

}  // namespace oarlock::gpu::gather
