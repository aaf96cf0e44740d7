// A call's edges, grouped by their targets or by their sources.
#pragma once

#include "backends/cpu/gather/passes.h"

namespace oarlock::cpu::gather {

/// An entry's index is its other end. Within a row, entries keep their order.
class Graph {
 public:
  /// By targets, without the edges that the mask leaves out.
  explicit Graph(const Call& call);

  /// By sources.
  [[nodiscard]] Graph reversed() const;

  [[nodiscard]] Compressed lines() const { return Compressed(entries_); }
  /// Where each entry was before: among the call's edges, or in the graph that this one reverses.
  [[nodiscard]] const int32_t* order() const { return entries_.values().data<int32_t>(); }
  /// The same rows, with `order` for their indices. There were `count` places.
  [[nodiscard]] Compressed lines_of_places(int64_t count) const;

 private:
  explicit Graph(AnyArray entries) : entries_(std::move(entries)) {}

  AnyArray entries_;
};

}  // namespace oarlock::cpu::gather
