#include "ops/linear/definition.h"

#include "core/weight/modes.h"

namespace oarlock::layer {

Settings read_settings(std::string_view who, const Arguments& arguments) {
  Settings settings;
  if (const auto* name = std::get_if<std::string>(&arguments.attributes[kActivation])) {
    settings.activation = kActivations.parse(who, *name);
  }
  const auto* packed = std::get_if<PackedWeight>(&arguments.inputs[kW]);
  if (packed != nullptr) settings.compute = packed->compute();
  if (const auto* name = std::get_if<std::string>(&arguments.attributes[kCompute])) {
    settings.compute = kComputes.parse(who, *name);
    if (packed != nullptr && packed->compute() != settings.compute) {
      fail(who, "compute is '", *name, "', but w was packed for '", packed->compute(), "'");
    }
  }
  if (const auto* alpha = std::get_if<double>(&arguments.attributes[kAlpha])) {
    settings.alpha = *alpha;
  }
  return settings;
}

Operator forward_definition() {
  using enum AttributeSlot::Kind;
  return {
      .name = kForward,
      .dtypes = {kFloat32, kFloat64, kFloat16, kBFloat16},
      .dimensions = {{.name = "K", .meaning = "number of input features", .limit = kMaxFeatures},
                     {.name = "N", .meaning = "number of output features", .limit = kMaxFeatures}},
      .inputs = {{.name = "x", .dims = {"K"}, .stacked = true},
                 {.name = "w", .dims = {"K", "N"}, .kind = Operand::Kind::kWeight},
                 {.name = "bias", .dims = {"N"}, .optional = true}},
      .attributes = {{"activation", kText}, {"compute", kText}, {"alpha", kReal}},
      .outputs = {{.name = "y", .dims = {"N"}, .stacked = true}},
      .check = [](const Operator& op,
                  const Arguments& arguments) { read_settings(op.name, arguments); },
      .backward = kBackward,
  };
}

Operator backward_definition() {
  Operator op = forward_definition();
  op.name = kBackward;
  op.inputs.push_back({.name = "grad", .dims = {"N"}, .stacked = true});
  op.outputs = {{.name = "dx", .dims = {"K"}, .stacked = true},
                {.name = "dw", .dims = {"K", "N"}},
                {.name = "dbias", .dims = {"N"}}};
  op.backward.clear();
  return op;
}

}  // namespace oarlock::layer
