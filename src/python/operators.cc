// One binding for every operator, built in or loaded, driven by its definition.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "base/message.h"
#include "core/contract.h"
#include "oarlock/library.h"
#include "oarlock/registry.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"
#include "python/plain_arguments.h"

namespace oarlock::python {
namespace {

/// No registry is ever destroyed.
struct BoundOperator {
  const Registry* registry;
  const Operator* op;
};

nb::object result_of(const Operator& op, const Arguments& arguments, const Operand& output,
                     const Tensor*& next) {
  const size_t count = tensor_count(op, arguments, output);
  if (output.like.empty() ||
      !std::holds_alternative<TensorList>(arguments.inputs[model_of(op, output)])) {
    return count == 0 ? nb::none() : to_python(*next++);
  }
  nb::list items;
  for (size_t item = 0; item < count; ++item) {
    items.append(to_python(*next++));
  }
  return items;
}

/// The outputs, or None if an argument has to be converted first.
nb::object call(BoundOperator bound, const nb::tuple& values) {
  const Operator& op = *bound.op;
  PlainArguments arguments;
  if (!arguments.read(op, values)) return nb::none();
  const std::vector<Tensor> outputs =
      without_gil([&] { return bound.registry->call(op.name, arguments.get()); });
  nb::object results = nb::steal(PyTuple_New(std::ssize(op.outputs)));
  if (!results) nb::raise_python_error();
  const Tensor* next = outputs.data();
  for (int place = 0; place < std::ssize(op.outputs); ++place) {
    PyTuple_SET_ITEM(results.ptr(), place,
                     result_of(op, arguments.get(), op.outputs[place], next).release().ptr());
  }
  return results;
}

BoundOperator builtin(std::string_view name) {
  const Registry& builtins = registry();
  return {&builtins, &builtins.find(name)};
}

std::vector<BoundOperator> load_operators(const std::filesystem::path& path) {
  const Registry& loaded = load_library(path);
  std::vector<BoundOperator> all;
  for (const Operator& op : loaded.operators()) {
    all.push_back({&loaded, &op});
  }
  return all;
}

std::string describe(const Operand& operand) {
  if (!operand.like.empty()) return concat("like ", operand.like);
  return concat(operand.is_list ? "a list of " : "",
                operand.any_shape ? "any shape" : spell_shape(operand, 0),
                operand.kind == Operand::Kind::kFixed ? concat(", ", operand.dtype) : "");
}

nb::list describe_all(const std::vector<Operand>& operands) {
  nb::list rows;
  for (const Operand& operand : operands) {
    rows.append(nb::make_tuple(operand.name, describe(operand), operand.is_list, operand.optional));
  }
  return rows;
}

nb::list describe_attributes(BoundOperator self) {
  constexpr std::array kTypes{"float", "str", "float", "bool", "int"};
  nb::list rows;
  for (const AttributeSlot& slot : self.op->attributes) {
    rows.append(nb::make_tuple(slot.name, kTypes.at(static_cast<size_t>(slot.kind)), slot.is_list,
                               slot.required, slot.fallback));
  }
  return rows;
}

nb::list describe_kernels(BoundOperator self) {
  nb::list rows;
  for (const Backend& backend : self.registry->backends()) {
    for (const Kernel& kernel : backend.kernels) {
      if (kernel.op == self.op->name)
        rows.append(nb::make_tuple(backend.name, to_string(kernel.dtype)));
    }
  }
  return rows;
}

}  // namespace

void bind_operators(nb::module_& module) {
  nb::class_<BoundOperator> type(module, "Operator");
  type.def("call", call);
  type.def("name", [](BoundOperator self) { return self.op->name; });
  type.def("doc", [](BoundOperator self) { return nb::bytes(self.op->doc.c_str()); });
  type.def("backward", [](BoundOperator self) { return self.op->backward; });
  type.def("inputs", [](BoundOperator self) { return describe_all(self.op->inputs); });
  type.def("outputs", [](BoundOperator self) { return describe_all(self.op->outputs); });
  type.def("attributes", describe_attributes);
  type.def("kernels", describe_kernels);

  module.def("call", [](std::string_view name, const nb::tuple& values) {
    return call(builtin(name), values);
  });
  module.def("builtin", builtin);
  module.def("load_library", load_operators, nb::call_guard<ReleasedGil>());
}

}  // namespace oarlock::python
