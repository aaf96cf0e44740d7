// One binding for every operator, driven by its definition.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <string>
#include <vector>

#include "oarlock/check.h"
#include "oarlock/registry.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"
#include "python/plain_arguments.h"

namespace oarlock::python {
namespace {

/// The outputs, or None if an argument has to be converted first.
nb::object call(std::string_view name, const nb::tuple& values, nb::handle array_type) {
  PlainArguments arguments;
  if (!arguments.read(registry().find(name), values, array_type)) return nb::none();
  const std::vector<Tensor> outputs =
      without_gil([&] { return registry().call(name, arguments.get()); });
  nb::object results = nb::steal(PyTuple_New(std::ssize(outputs)));
  if (!results) nb::raise_python_error();
  for (int place = 0; place < std::ssize(outputs); ++place) {
    PyTuple_SET_ITEM(results.ptr(), place, nb::cast(to_numpy(outputs[place])).release().ptr());
  }
  return results;
}

template <class Named>
nb::list names_of(const std::vector<Named>& all) {
  nb::list names;
  for (const Named& each : all) {
    names.append(each.name);
  }
  return names;
}

nb::tuple argument_names(std::string_view name) {
  const Operator& op = registry().find(name);
  return nb::make_tuple(names_of(op.inputs), names_of(op.attributes));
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
  // The type lives as long as NumPy does.
  const nb::handle array_type = nb::module_::import_("numpy").attr("ndarray");
  module.def("call", [array_type](std::string_view name, const nb::tuple& values) {
    return call(name, values, array_type);
  });
  module.def("argument_names", argument_names);
  module.def("backends_by_device", backends_by_device);
  module.def("check_device", check_device, nb::arg("device"));
}

}  // namespace oarlock::python
