// The table of cases for edge attention. They are small enough to run under an emulator.
#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/floats.h"
#include "ops/edge_attention/problem.h"

namespace oarlock::graphs {
namespace {

struct Setup {
  std::string name;
  int64_t targets = 7;
  int64_t sources = 5;
  int64_t edges = 20;
  int64_t heads = 2;
  int64_t head_size = 4;
  int64_t value_size = 4;
  int64_t features = 0;
  bool maps_keys = false;
  bool maps_values = false;
  /// The share of edges that the mask leaves out. Their ends are out of range, and hold NaN.
  double hidden = 0;
  bool has_gains = false;
  bool has_grad_weights = false;
  Layout layout = Layout::kRowMajor;
  std::optional<double> scale{};
  /// An input with one NaN, in its middle.
  std::string_view spoiled{};
  /// By how much long sums, or large scores, magnify rounding errors.
  double condition = 1;
};

std::vector<Setup> graph_setups() {
  std::vector<Setup> table{
      {.name = "no edges", .edges = 0, .features = 2, .maps_keys = true, .maps_values = true},
      {.name = "no nodes", .targets = 0, .sources = 0, .edges = 0},
      {.name = "no sources", .sources = 0, .edges = 3, .hidden = 1},
      {.name = "no heads", .heads = 0, .features = 2, .maps_keys = true},
      {.name = "no features", .maps_keys = true, .maps_values = true},
      {.name = "many nodes alone",
       .targets = 60,
       .sources = 50,
       .features = 3,
       .maps_keys = true,
       .maps_values = true},
      {.name = "mapped keys", .heads = 3, .head_size = 11, .features = 17, .maps_keys = true},
      {.name = "mapped values", .value_size = 37, .features = 1, .maps_values = true},
      {.name = "one number for each head",
       .heads = 4,
       .head_size = 1,
       .features = 5,
       .maps_keys = true},
      {.name = "many edges",
       .targets = 300,
       .sources = 200,
       .edges = 2500,
       .heads = 1,
       .head_size = 2,
       .value_size = 2,
       .features = 2,
       .maps_keys = true,
       .maps_values = true,
       .condition = 2},
      {.name = "two hubs",
       .targets = 2,
       .sources = 2,
       .edges = 2300,
       .head_size = 1,
       .value_size = 2,
       .features = 1,
       .maps_keys = true,
       .condition = 4},
      {.name = "large scores", .scale = 40, .condition = 200},
      {.name = "NaN in q", .features = 2, .maps_keys = true, .spoiled = "q"},
      {.name = "NaN in v", .spoiled = "v"},
      {.name = "NaN in q, of a node alone",
       .targets = 60,
       .edges = 3,
       .features = 2,
       .maps_keys = true,
       .spoiled = "q"},
  };
  int64_t turn = 0;
  for (const int64_t size : {0, 1, 3, 8, 16, 19, 32, 48, 70, 147}) {
    const int64_t heads = size > 32 ? 1 + turn++ % 2 : std::array{2, 19, 5, 8, 3, 1, 4}[turn++];
    table.push_back({.name = concat("H = ", heads, ", D = ", size),
                     .edges = 13,
                     .heads = heads,
                     .head_size = size,
                     .value_size = size});
  }
  for (const Layout layout : {Layout::kRowMajor, Layout::kPadded, Layout::kInterleaved,
                              Layout::kTransposed, Layout::kReversed, Layout::kRepeated}) {
    table.push_back({.name = concat("every option, layout ", static_cast<int>(layout)),
                     .edges = 40,
                     .value_size = 9,
                     .features = 3,
                     .maps_keys = true,
                     .maps_values = true,
                     .hidden = layout == Layout::kRepeated ? 0 : 0.2,
                     .has_gains = true,
                     .has_grad_weights = true,
                     .layout = layout,
                     .scale = 0.4});
  }
  return table;
}

class GraphMaker {
 public:
  GraphMaker(std::string_view op, const Setup& setup, DType dtype, bool is_additive)
      : made{.name = concat(is_additive ? "additive, " : "", setup.name),
             .request = Request(op),
             .condition = setup.condition},
        setup_(setup) {
    const int64_t heads = setup.heads;
    // A head's additive score is not scaled by its size.
    const double small = 1 / std::sqrt(std::max<int64_t>(setup.head_size, 1));
    const double of_map = 1 / std::sqrt(std::max<int64_t>(setup.features, 1));
    add("q", dtype, {setup.targets, heads, setup.head_size});
    add("k", dtype, {setup.sources, heads, setup.head_size});
    add("v", dtype, {setup.sources, heads, setup.value_size});
    if (is_additive) add("score_vector", dtype, {heads, setup.head_size}, small);
    if (setup.maps_keys) add("key_map", dtype, {setup.features, heads, setup.head_size}, of_map);
    if (setup.maps_values)
      add("value_map", dtype, {setup.features, heads, setup.value_size}, of_map);
    std::vector<MutableTensorView> of_edges;
    if (setup.maps_keys || setup.maps_values) {
      of_edges.push_back(add("edge_features", dtype, {setup.edges, setup.features}));
    }
    if (setup.has_gains) of_edges.push_back(add("gains", sum_type(dtype), {setup.edges, heads}));
    add_edges(of_edges);
    made.request.attribute("scale", setup.scale).attribute("negative_slope", 0.25);
  }

  MutableTensorView add(std::string_view name, DType dtype, const Dims& shape, double size = 1) {
    const MutableTensorView view =
        made.fill(dtype, shape, setup_.layout, [&](int64_t) { return size * random_.value(); });
    if (setup_.spoiled == name) set_value(view, view.size() / 2, kNotANumber);
    made.request.input(name, view);
    return view;
  }

  Case made;

 private:
  static constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

  void add_edges(std::span<const MutableTensorView> of_edges) {
    const int64_t count = setup_.edges;
    const auto draw = [&](int64_t flat) {
      const int64_t nodes = flat < count ? setup_.sources : setup_.targets;
      return std::floor(random_.fraction() * static_cast<double>(nodes));
    };
    const Layout layout = setup_.layout == Layout::kRepeated ? Layout::kRowMajor : setup_.layout;
    const MutableTensorView index =
        made.fill(setup_.heads % 2 == 0 ? kInt64 : kInt32, {2, count}, layout, draw);
    made.request.input("edge_index", index);
    if (setup_.hidden == 0) return;
    const auto keeps = [&](int64_t edge) {
      if (random_.fraction() >= setup_.hidden) return 3;
      set_value(index, edge, -1);
      set_value(index, count + edge, 1e9);
      for (const MutableTensorView& rows : of_edges) {
        set_value(rows, edge * rows.shape()[1], kNotANumber);
      }
      return 0;
    };
    made.request.input("edge_mask", made.fill(kInt32, {count}, layout, keeps));
  }

  const Setup& setup_;
  Random random_{1};
};

}  // namespace

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  const Registry reference = registry().only("reference");
  size_t turn = dtype == kBFloat16 ? 1 : 0;
  for (const Setup& setup : graph_setups()) {
    ++turn;
    for (const bool is_additive : {false, true}) {
      // The 16-bit types run float32's code, so they share the cases out.
      if (is_half(dtype) && is_additive == (turn % 2 == 0)) continue;
      GraphMaker maker(op, setup, dtype, is_additive);
      if (op.ends_with("_backward")) {
        const GraphMaker forward("edge_attention", setup, dtype, is_additive);
        const std::vector<Tensor> results =
            reference.call("edge_attention", forward.made.request.arguments);
        const Tensor weights = maker.made.memory.emplace_back(results[1]);
        maker.made.request.input("weights", weights);
        maker.add("grad", dtype, results[0].shape());
        if (setup.has_grad_weights) maker.add("grad_weights", weights.dtype(), weights.shape());
      }
      visit(maker.made);
    }
  }
}

}  // namespace oarlock::graphs
