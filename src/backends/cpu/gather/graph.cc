#include "backends/cpu/gather/graph.h"

#include <numeric>

#include "core/sparse/formats.h"
#include "ops/edge_attention/problem.h"

namespace oarlock::cpu::gather {
namespace {

Tensor places_below(int64_t count) {
  Tensor places(kInt32, {count});
  std::iota(places.data<int32_t>(), places.data<int32_t>() + count, 0);
  return places;
}

AnyArray by_targets(const Call& call) {
  const graphs::Edges edges(call);
  const int64_t targets = call.size("Nq");
  const int64_t sources = call.size("Nk");
  // The last row has the edges that are left out.
  const AnyArray all = sparse::csr_from_coordinates({call.op.name}, edges.targets, edges.sources,
                                                    places_below(call.size("E")),
                                                    {targets + 1, std::max<int64_t>(sources, 1)});
  const Dims kept{sparse::Indices(all.offsets())[targets]};
  return {Storage::kCsr,
          all.offsets().with_layout({targets + 1}, {1}),
          all.indices().with_layout(kept, {1}),
          all.values().with_layout(kept, {1}),
          {targets, sources}};
}

}  // namespace

Graph::Graph(const Call& call) : Graph(by_targets(call)) {}

Graph Graph::reversed() const {
  const AnyArray placed = sparse::with_values(entries_, places_below(entries_.nnz()));
  return Graph(sparse::as_csr(sparse::transposed(placed)));
}

Compressed Graph::lines_of_places(int64_t count) const {
  Compressed own = lines();
  own.indices = sparse::Indices(entries_.values());
  own.columns = count;
  return own;
}

}  // namespace oarlock::cpu::gather
