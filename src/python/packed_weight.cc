#include "oarlock/packed_weight.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "core/weight/modes.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"

namespace oarlock::python {

void bind_packed_weight(nb::module_& module) {
  using Self = const PackedWeight&;
  nb::class_<PackedWeight> type(module, "PackedWeight");
  type.def_static("pack", [](const InputArray& w, std::string_view compute) {
    const Compute mode = kComputes.parse("pack_weight", compute);
    return without_gil([&] { return pack_weight(view_of(w), mode); });
  });
  type.def_static("from_values", [](std::string_view compute, bool is_double,
                                    const InputArray& values, const InputArray& scales) {
    return without_gil([&] {
      return PackedWeight::from_values(compute, is_double ? kFloat64 : kFloat32, view_of(values),
                                       view_of(scales));
    });
  });
  type.def("compute", [](Self self) { return to_string(self.compute()); });
  type.def("dtype", [](Self self) { return to_string(self.dtype()); });
  type.def("shape", [](Self self) { return std::pair(self.shape()[0], self.shape()[1]); });
  type.def("nbytes", &PackedWeight::nbytes);
  type.def("describe", [](Self self) { return to_string(self); });
  type.def("values",
           [](Self self) { return to_numpy(without_gil([&] { return self.values(); })); });
  type.def("scales", [](Self self) { return to_numpy(self.scales()); });
  type.def("unpack",
           [](Self self) { return to_numpy(without_gil([&] { return self.unpack(); })); });
}

}  // namespace oarlock::python
