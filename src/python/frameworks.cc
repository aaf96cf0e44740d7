// What the frameworks lend to a call: threads, streams, memory, and a place in a compiled program.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "base/message.h"
#include "core/drivers.h"
#include "oarlock/device.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/dlpack.h"
#include "python/gil.h"
#include "python/host_threads.h"
#include "python/narrowing.h"
#include "python/prepared_call.h"

namespace oarlock::python {

namespace {

void* to_pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): Python's form
}

/// `allocate` takes a type's name and a shape, and gives an address, or else says why it cannot.
nb::object with_loan(std::string_view device, uintptr_t stream, const nb::callable& allocate,
                     const nb::callable& work) {
  const Loan loan(find_device(device), to_pointer(stream), [&](DType dtype, const Dims& shape) {
    const nb::gil_scoped_acquire held;
    const nb::object answer = allocate(to_string(dtype), to_tuple(shape));
    if (nb::isinstance<nb::str>(answer)) throw MemoryError(nb::cast<std::string>(answer));
    return to_pointer(nb::cast<uintptr_t>(answer));
  });
  return work();
}

nb::tuple locate(const Tensor& array) {
  return nb::make_tuple(reinterpret_cast<uintptr_t>(array.handle()), to_string(array.dtype()),
                        to_tuple(array.shape()));
}

void prepare(PreparedCall* place, BoundOperator bound, const nb::tuple& values, nb::handle unwanted,
             const std::vector<std::string>& output_dtypes, uint64_t token) {
  std::vector<DType> dtypes;
  for (const std::string& name : output_dtypes) {
    const std::optional<DType> dtype = dtype_named(name);
    if (!dtype) fail<TypeError>(bound.op->name, "an output cannot be held as ", name);
    dtypes.push_back(*dtype);
  }
  ArgumentReader reader(*bound.op, nb::handle(&PyLong_Type));
  new (place) PreparedCall(bound, reader.require(values, unwanted), dtypes, token);
}

nb::object narrow(std::string_view who, std::string_view name, const TensorView& wide,
                  std::string_view dtype) {
  const std::optional<DType> wanted = dtype_named(dtype);
  if (!wanted) fail<TypeError>(who, name, " cannot be held as ", dtype);
  return to_numpy(without_gil([&] { return narrowed(who, name, wide, *wanted); }));
}

}  // namespace

void bind_frameworks(nb::module_& module) {
  const nb::class_<HostThreads> host_threads(module, "HostThreads");
  nb::class_<FewerThreads, HostThreads>(module, "FewerThreads").def(nb::init<int>());
  nb::class_<PyTorchThreads, HostThreads>(module, "PyTorchThreads")
      .def("__init__", [](PyTorchThreads* place, uintptr_t address) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how ctypes gives it
        new (place) PyTorchThreads(reinterpret_cast<PyTorchThreads::ParallelFor>(address));
      });
  nb::class_<PreparedCall>(module, "PreparedCall").def("__init__", prepare);
  module.attr("RUN_PREPARED_ADDRESS") = reinterpret_cast<uintptr_t>(&PreparedCall::run);
  module.attr("COUNT_HOLDERS_ADDRESS") = reinterpret_cast<uintptr_t>(&PreparedCall::count_holders);
  module.def("with_loan", with_loan);
  module.def("locate", locate);
  module.def("narrow", narrow);
}

}  // namespace oarlock::python
