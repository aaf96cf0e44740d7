// What the frameworks' bridges need of any operator: to run it on their tensors, to know its
// outputs without running it, and to prepare it for a compiled program.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "base/message.h"
#include "base/parallel.h"
#include "core/drivers.h"
#include "oarlock/device.h"
#include "python/bindings.h"
#include "python/bound_operator.h"
#include "python/dlpack.h"
#include "python/gil.h"
#include "python/host_threads.h"
#include "python/narrowing.h"
#include "python/numpy.h"
#include "python/plain_arguments.h"
#include "python/prepared_call.h"

namespace oarlock::python {

namespace nb = nanobind;

namespace {

/// A capsule for each of the outputs' tensors, or None if an argument has to be converted first.
nb::object exchange(BoundOperator bound, const nb::tuple& values, HostThreads* threads) {
  PlainArguments arguments(PlainArguments::Arrays::kCapsules);
  if (!arguments.read(*bound.op, values)) return nb::none();
  const ScopedExecutor borrowed(threads);
  nb::list capsules;
  for (const Tensor& output :
       without_gil([&] { return bound.registry->call(bound.op->name, arguments.get()); })) {
    capsules.append(to_capsule(output));
  }
  return capsules;
}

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

/// The address, type and shape of a capsule or an Array.
nb::tuple locate(nb::handle array) {
  const std::optional<TensorView> exchanged = view_of_capsule("oarlock", "a result", array);
  const TensorView view = exchanged ? *exchanged : TensorView(nb::cast<const Tensor&>(array));
  return nb::make_tuple(reinterpret_cast<uintptr_t>(view.handle()), to_string(view.dtype()),
                        to_tuple(view.shape()));
}

Arguments read_outlines(const Operator& op, const nb::tuple& values) {
  PlainArguments arguments(PlainArguments::Arrays::kOutlines);
  if (!arguments.read(op, values)) fail<TypeError>(op.name, "an argument cannot be read");
  return arguments.get();
}

nb::list infer(BoundOperator bound, const nb::tuple& values) {
  // A traced program may learn its patterns only when it runs.
  Operator op = *bound.op;
  for (Operand& input : op.inputs) {
    input.optional |= input.kind == Operand::Kind::kPattern;
  }
  nb::list types;
  for (const TensorType& type : infer_outputs(op, read_outlines(op, values))) {
    types.append(nb::make_tuple(to_string(type.dtype), to_tuple(type.shape), type.is_open));
  }
  return types;
}

void prepare(PreparedCall* place, BoundOperator bound, const nb::tuple& values,
             const std::vector<std::string>& output_dtypes, uint64_t token) {
  std::vector<DType> dtypes;
  for (const std::string& name : output_dtypes) {
    const std::optional<DType> dtype = dtype_named(name);
    if (!dtype) fail<TypeError>(bound.op->name, "an output cannot be held as ", name);
    dtypes.push_back(*dtype);
  }
  new (place) PreparedCall(bound, read_outlines(*bound.op, values), dtypes, token);
}

nb::object narrow(std::string_view who, std::string_view name, nb::handle array,
                  std::string_view dtype) {
  HeldArrays held;
  const std::optional<Elements> wide = held.view(array);
  const std::optional<DType> wanted = dtype_named(dtype);
  if (!wide || !wanted) fail<TypeError>(who, name, " cannot be held as ", dtype);
  return to_numpy(without_gil([&] { return narrowed(who, name, *wide, *wanted); }));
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
  module.def("exchange", exchange, nb::arg(), nb::arg(), nb::arg().none());
  module.def("with_loan", with_loan);
  module.def("locate", locate);
  module.def("infer", infer);
  module.def("narrow", narrow);
}

}  // namespace oarlock::python
