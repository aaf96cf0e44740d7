// Additive scores and their gradients. The edge features are inside leaky_relu, so they are mapped
// edge by edge, a few at a time.
#pragma once

#include <optional>

#include "backends/cpu/gather/graph.h"
#include "ops/edge_attention/problem.h"

namespace oarlock::cpu::gather {

class AdditiveScores {
 public:
  /// Gradients that a backward pass may find on its way.
  struct Extras {
    bool wants_vector = false;
    bool wants_map = false;
    /// If it is not null, it adds to each entry's row of F.
    std::byte* dfeatures = nullptr;
    std::optional<Elements> dscore_vector{};
    std::optional<Elements> dkey_map{};
  };

  /// `features` is row-major, and is null if the keys have no map.
  AdditiveScores(const Passes& passes, const Call& call, const graphs::Geometry& sizes,
                 const void* features);

  void score(const Graph& graph, void* scores) const;

  /// The gradient of q, for a graph by targets, or of k, for one by sources. Entry i is the call's
  /// edge edges[i].
  void derive(const Graph& graph, bool by_targets, const int32_t* edges, const Weights& dscores,
              const Rows& out, Extras& extras) const;

 private:
  class Chunks;

  const Passes& passes_;
  const graphs::Geometry& sizes_;
  Elements q_;
  Elements k_;
  Elements score_vector_;
  const void* features_;
  /// [F, H * D].
  std::optional<Elements> map_;
  /// Of all the heads.
  int64_t width_;
  int64_t padded_;
};

}  // namespace oarlock::cpu::gather
