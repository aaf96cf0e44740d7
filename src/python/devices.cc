// Arrays on other devices, and what `oarlock info` and `oarlock check` say of the devices.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "base/message.h"
#include "core/drivers.h"
#include "oarlock/check.h"
#include "oarlock/device.h"
#include "oarlock/registry.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/dlpack.h"
#include "python/gil.h"

namespace oarlock::python {
namespace {

constexpr const char* kArrayDoc = R"(A row-major array on a plug-in's device, made by `to_device`.

It has `shape`, `dtype`, `device`, `ndim`, `size` and DLPack. Operators take it and return it, and
`to_device(x, "cpu")` brings it back as NumPy's.

>>> isinstance(ol.to_device(np.ones(2), "cpu"), ol.Array)
False
)";

nb::tuple dlpack_device(const Tensor& tensor) {
  return nb::make_tuple(static_cast<int>(tensor.device().kind), tensor.device().index);
}

nb::object export_dlpack(const Tensor& tensor, nb::handle /*stream*/, nb::handle max_version,
                         nb::handle device, nb::handle copy) {
  if (!device.is_none() && !nb::tuple(device).equal(dlpack_device(tensor))) {
    throw nb::buffer_error("Array: it is copied to another device only by to_device");
  }
  const bool copies = copy.is(nb::bool_(true));
  const Tensor own = without_gil([&] {
    Tensor ready = copies ? to_device(tensor, tensor.device()) : tensor;
    // Whatever the consumer's stream is, the work is then done.
    synchronize(tensor.device());
    return ready;
  });
  return to_capsule(own, !max_version.is_none() && nb::cast<int>(max_version[0]) >= 1);
}

void bind_array(nb::module_& module) {
  using Self = const Tensor&;
  const auto refuse_copy = [](Self self, const nb::args&, const nb::kwargs&) {
    fail<DeviceError>("Array", "it is on ", self.device(),
                      ", and is copied to the CPU only by to_device(x, \"cpu\")");
  };
  nb::class_<Tensor> type(module, "Array", kArrayDoc, nb::is_weak_referenceable());
  type.attr("__module__") = "oarlock";
  type.def_prop_ro("shape", [](Self self) { return to_tuple(self.shape()); });
  type.def_prop_ro("dtype", [](Self self) {
    return nb::module_::import_("numpy").attr("dtype")(to_string(self.dtype()));
  });
  type.def_prop_ro("device", [](Self self) { return to_string(self.device()); });
  type.def_prop_ro("ndim", [](Self self) { return self.rank(); });
  type.def_prop_ro("size", [](Self self) { return self.size(); });
  type.def("__repr__", [](Self self) {
    return concat("Array(shape=", self.shape(), ", dtype=", self.dtype(),
                  ", device=", self.device(), ")");
  });
  type.def("__array__", refuse_copy);
  type.def("__reduce_ex__", refuse_copy);
  const auto option = [](const char* name) { return nb::arg(name) = nb::none(); };
  type.def("__dlpack__", export_dlpack, nb::kw_only(), option("stream"), option("max_version"),
           option("dl_device"), option("copy"));
  type.def("__dlpack_device__", dlpack_device);
}

std::map<std::string, std::vector<std::string>> backends_by_device() {
  std::map<std::string, std::vector<std::string>> names;
  for (const Driver* driver : drivers()) {
    names[driver->name];
  }
  for (const Backend& backend : registry().backends()) {
    names[kind_name(backend.device)].push_back(backend.name);
  }
  return names;
}

/// With no `operators` named, all are checked.
nb::list check_device(std::string_view name, const std::vector<std::string>& operators) {
  const Device device = find_device(name);
  std::vector<Backend> backends;
  for (const Backend& backend : registry().backends()) {
    if (backend.device == device.kind && backend.name != "reference") backends.push_back(backend);
  }
  for (Backend& backend : backends) {
    std::erase_if(backend.kernels, [&](const Kernel& kernel) {
      return !operators.empty() && std::ranges::count(operators, kernel.op) == 0;
    });
  }
  nb::list rows;
  for (const CheckResult& result :
       without_gil([&] { return check_backends(backends, device.index); })) {
    rows.append(nb::make_tuple(result.op, to_string(result.dtype), result.backend, result.cases,
                               result.worst_error, result.failure, result.declined));
  }
  return rows;
}

}  // namespace

void bind_devices(nb::module_& module) {
  bind_array(module);
  module.def(
      "find_device", [](std::string_view name) { return to_string(find_device(name)); },
      nb::call_guard<ReleasedGil>());
  module.def(
      "synchronize", [](std::string_view name) { synchronize(find_device(name)); },
      nb::call_guard<ReleasedGil>());
  module.def("reshaped", [](Tensor array, const std::vector<int64_t>& shape) {
    const Dims own(shape);
    detail::check_element_count(array.size(), own);
    static_cast<MutableTensorView&>(array) = array.with_layout(own, row_major_strides(own));
    return array;
  });
  module.def("backends_by_device", backends_by_device);
  module.def("check_device", check_device, nb::arg("device"),
             nb::arg("operators") = std::vector<std::string>());
}

}  // namespace oarlock::python
