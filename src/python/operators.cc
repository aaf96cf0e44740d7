// One binding for every operator, driven by its definition.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "oarlock/check.h"
#include "oarlock/registry.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"

namespace oarlock::python {
namespace {

using GivenInputs =
    std::map<std::string, std::variant<InputArray, const Pattern*, const PackedWeight*>>;
using GivenAttributes = std::map<std::string, std::variant<double, std::string>>;

Arguments in_order(const Operator& op, const GivenInputs& inputs,
                   const GivenAttributes& attributes) {
  Arguments arguments;
  arguments.inputs.reserve(op.inputs.size());
  for (const Operand& operand : op.inputs) {
    Input& input = arguments.inputs.emplace_back();
    const auto given = inputs.find(operand.name);
    if (given == inputs.end()) continue;
    if (const auto* array = std::get_if<InputArray>(&given->second)) {
      input = view_of(*array);
    } else if (const auto* pattern = std::get_if<const Pattern*>(&given->second)) {
      input = **pattern;
    } else {
      input = *std::get<const PackedWeight*>(given->second);
    }
  }
  arguments.attributes.reserve(op.attributes.size());
  for (const AttributeSlot& slot : op.attributes) {
    Attribute& attribute = arguments.attributes.emplace_back();
    const auto given = attributes.find(slot.name);
    if (given == attributes.end()) continue;
    std::visit([&](const auto& value) { attribute = value; }, given->second);
  }
  return arguments;
}

std::vector<OutputArray> call(std::string_view name, const GivenInputs& inputs,
                              const GivenAttributes& attributes) {
  const Arguments arguments = in_order(registry().find(name), inputs, attributes);
  std::vector<OutputArray> outputs;
  for (const Tensor& output : without_gil([&] { return registry().call(name, arguments); })) {
    outputs.push_back(to_numpy(output));
  }
  return outputs;
}

std::map<std::string, std::vector<std::string>> backends_by_device() {
  std::map<std::string, std::vector<std::string>> names;
  for (const Backend& backend : registry().backends()) {
    names[to_string(Device{backend.device})].push_back(backend.name);
  }
  return names;
}

nb::list check_device(std::string_view device) {
  std::vector<Backend> backends;
  for (const Backend& backend : registry().backends()) {
    if (to_string(Device{backend.device}) == device && backend.name != "reference") {
      backends.push_back(backend);
    }
  }
  nb::list rows;
  for (const CheckResult& result : without_gil([&] { return check_backends(backends); })) {
    rows.append(nb::make_tuple(result.op, to_string(result.dtype), result.backend, result.cases,
                               result.worst_error, result.failure));
  }
  return rows;
}

}  // namespace

void bind_operators(nb::module_& module) {
  module.def("call", call, nb::arg("name"), nb::arg("inputs"), nb::arg("attributes"));
  module.def("backends_by_device", backends_by_device);
  module.def("check_device", check_device, nb::arg("device"));
}

}  // namespace oarlock::python
