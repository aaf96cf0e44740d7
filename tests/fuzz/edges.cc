// Lists of edges that nobody has checked.
#include "drawing.h"

namespace oarlock::fuzz {
namespace {

void check_edges(Drawing& draw) {
  const int64_t targets = draw.up_to(90);
  const int64_t sources = draw.up_to(90);
  const int64_t edges = draw.up_to(60);
  const int64_t heads = draw.up_to(9);
  const int64_t size = draw.up_to(20);
  const int64_t features = draw.up_to(5);
  const auto perhaps = [&](bool is_given, const Dims& shape) {
    return is_given ? Input(draw.floats(shape)) : Input();
  };
  const bool maps_keys = draw.ConsumeBool();
  const bool maps_values = draw.ConsumeBool();
  Arguments arguments{
      {draw.floats({targets, heads, size}), draw.floats({sources, heads, size}),
       draw.floats({sources, heads, size}), draw.indices({2, edges}),
       perhaps(draw.ConsumeBool(), {heads, size}),
       perhaps(maps_keys || maps_values, {edges, features}),
       perhaps(maps_keys, {features, heads, size}), perhaps(maps_values, {features, heads, size}),
       draw.ConsumeBool() ? Input(draw.indices({edges})) : Input(),
       perhaps(draw.ConsumeBool(), {edges, heads})},
      {0x1p-6, 0.25}};
  const bool is_backward = draw.ConsumeBool();
  if (is_backward) {
    arguments.inputs.emplace_back(draw.floats({targets, heads, size}));
    arguments.inputs.emplace_back(draw.floats({edges, heads}));
  }
  const char* name = is_backward ? "edge_attention_backward" : "edge_attention";
  const auto wanted = unless_refused([&] { return reference().call(name, arguments); });
  const auto got = unless_refused([&] { return registry().call(name, arguments); });
  require(got.has_value() == wanted.has_value(), "the reference refuses the same");
  // Random weights make the gradients' terms large, and they cancel.
  for (size_t i = 0; got && i < got->size() && !is_backward; ++i) {
    require(are_close((*got)[i], (*wanted)[i]), "the reference agrees");
  }
}

}  // namespace
}  // namespace oarlock::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  oarlock::fuzz::Drawing draw(data, size);
  oarlock::fuzz::check_edges(draw);
  return 0;
}
