// A linear map of edge features, applied once for each node and not for each edge.
//
// With a map W of [F, H, D], q · (f @ W) is (W @ q) · f, and the sum of weight * (f @ W) is
// (the sum of weight * f) @ W. A node with no edge is passed over, so its values reach nothing.
#pragma once

#include "backends/cpu/gather/passes.h"

namespace oarlock::cpu::gather {

class Folding {
 public:
  /// The arguments must outlive it.
  Folding(const Passes& passes, const Compressed& lines, const Elements& map)
      : passes_(passes), lines_(lines), map_(passes.packed(map)) {}

  /// [N, H, D] -> [N, H, F].
  [[nodiscard]] Tensor fold(const Rows& x) const;
  /// Adds y @ W to out, where y is [N, H, F].
  void unfold(const Rows& y, const Rows& out) const;
  /// W's gradient, where x is the gradient for y @ W.
  [[nodiscard]] Elements map_gradient(const Rows& y, const Rows& x) const;

 private:
  /// Calls visit(first, end) for short runs of nodes that have edges.
  template <class Visit>
  void for_each_run(int64_t first, int64_t end, const Visit& visit) const;
  void multiply_nodes(const Rows& a, const Rows& b, const Rows& out, Write write) const;
  [[nodiscard]] int threads() const;

  const Passes& passes_;
  const Compressed& lines_;
  Elements map_;
};

}  // namespace oarlock::cpu::gather
