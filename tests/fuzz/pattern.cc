// Patterns from indices, and from the runs that a pickle holds.
#include "drawing.h"

namespace oarlock::fuzz {
namespace {

// A run is three numbers however many keys it has, but to list them takes memory.
constexpr int64_t kMostListed = 1 << 12;

Pattern draw_pattern(Drawing& draw, Extent shape) {
  const int64_t heads = draw.up_to(2);
  const int64_t entries = draw.up_to(60);
  const int64_t rows = shape.queries + 1 + draw.up_to(255) / 255;
  switch (draw.up_to(4)) {
    case 0: {
      const Tensor offsets = draw.indices(heads == 1 ? Dims{rows} : Dims{heads, rows}, true);
      return Pattern::from_csr(offsets, draw.indices({entries}), shape);
    }
    case 1: {
      const Tensor queries = draw.indices({entries});
      return Pattern::from_edges(queries, draw.indices({entries}), shape);
    }
    case 2: {
      const Tensor offsets = draw.indices({heads * (rows - 1) + 1}, true);
      return Pattern::from_runs(offsets, draw.indices({entries, 3}),
                                {heads, shape.queries, shape.keys});
    }
    case 3:
      return Pattern::global_tokens(shape, draw.indices({entries / 4}));
    default: {
      const int64_t left = draw.index();
      const int64_t right = draw.index();
      return Pattern::window(shape, left, right, draw.index());
    }
  }
}

void check_listing(const Pattern& pattern, Drawing& draw) {
  const Extent shape(pattern.num_queries(), pattern.num_keys());
  const auto [offsets, columns] = pattern.to_csr();
  require(Pattern::from_csr(offsets, columns, shape) == pattern, "its CSR gives it back");
  const Tensor queries = draw.indices({draw.up_to(8)}, true);
  const Tensor keys = draw.indices({draw.up_to(8)}, true);
  unless_refused([&] { return pattern.index(queries, keys); });
  if (const auto part = unless_refused([&] { return pattern.select(queries, keys); })) {
    require(part->nnz() <= pattern.nnz(), "a part has no more pairs");
  }
  require(pattern.used_keys().size() <= columns.size(), "it uses no more keys than it has pairs");
  if (shape.keys > kMostListed) return;
  require(Pattern::from_mask(pattern.to_mask()) == pattern, "its mask gives it back");

  const int64_t heads = pattern.num_heads();
  if (heads == 0) return;
  const Tensor q = draw.floats({heads, shape.queries, 3});
  const Tensor kv = draw.floats({1, shape.keys, 3});
  const Tensor wanted = reference().call("sparse_attention", {{q, kv, kv, pattern}, {}})[0];
  require(are_close(sparse_attention(q, kv, kv, pattern).out, wanted), "attention is right");
}

void check_patterns(Drawing& draw) {
  const int64_t queries = draw.up_to(40);
  const Extent shape(queries, draw.index());
  const auto a = unless_refused([&] { return draw_pattern(draw, shape); });
  if (!a) return;
  require(Pattern::from_runs(a->run_offsets(), a->runs(), a->shape()) == *a, "it can be stored");
  if (a->nnz() > kMostListed) return;
  check_listing(*a, draw);

  const auto b = unless_refused([&] { return draw_pattern(draw, shape); });
  if (!b || b->nnz() > kMostListed || a->num_heads() != 1 || b->num_heads() != 1) return;
  const Pattern either = *a | *b;
  require(either.nnz() + (*a & *b).nnz() == a->nnz() + b->nnz(), "pairs are counted once");
  require((*a - *b).nnz() == either.nnz() - b->nnz(), "a difference has the rest");
  require((either - *b) == (*a - *b), "it has none of what was taken away");
  check_listing(either, draw);

  const auto c = unless_refused([&] { return draw_pattern(draw, shape); });
  if (!c || c->nnz() > kMostListed || c->num_heads() != 1) return;
  const Pattern nested = either & *c;
  const int64_t counted = nested.nnz();
  require(nested == ((*a & *c) | (*b & *c)), "intersection distributes over union");
  require(Pattern::from_runs(nested.run_offsets(), nested.runs(), nested.shape()).nnz() == counted,
          "a formula has as many pairs as its runs");
}

}  // namespace
}  // namespace oarlock::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  oarlock::fuzz::Drawing draw(data, size);
  oarlock::fuzz::check_patterns(draw);
  return 0;
}
