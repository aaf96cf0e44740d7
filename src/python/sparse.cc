// Operands of any storage. A sparse one travels as (storage, offsets, indices, values, shape).
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "base/message.h"
#include "base/parallel.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/sparse/dense.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"
#include "oarlock/registry.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/dlpack.h"
#include "python/gil.h"
#include "python/host_threads.h"
#include "python/plain_arguments.h"

namespace oarlock::python {
namespace {

class OperandReader {
 public:
  explicit OperandReader(std::string_view who) : who_(who) {}

  Elements elements(std::string_view name, nb::handle array) {
    if (const std::optional<TensorView> lent = view_of_capsule(who_, name, array)) {
      return as_writable(*lent);
    }
    const std::optional<Elements> view = arrays_.view(array);
    if (!view) throw nb::type_error("an array does not hold aligned numbers");
    return *view;
  }

  AnyArray operand(std::string_view name, nb::handle value) {
    if (nb::isinstance<nb::tuple>(value)) {
      return {static_cast<Storage>(nb::cast<int>(value[0])), elements(name, value[1]),
              elements(name, value[2]), elements(name, value[3]),
              Dims(nb::cast<std::vector<int64_t>>(value[4]))};
    }
    const std::optional<AnyArray> number = read_number(value);
    return number ? *number : AnyArray(elements(name, value));
  }

 private:
  std::string_view who_;
  HeldArrays arrays_;
};

/// What is still the caller's memory is copied, so that every result owns its arrays.
nb::object part_to_python(const Elements& elements) {
  if (elements.owner() == nullptr) return part_to_python(to_device(elements, elements.device()));
  if (!elements.device().is_cpu()) return to_python(*elements.owner());
  return to_numpy(elements, *elements.owner());
}

nb::object result_to_python(const AnyArray& array) {
  if (!array.is_sparse()) return part_to_python(array.values());
  const nb::object indices = part_to_python(array.indices());
  return nb::make_tuple(
      static_cast<int>(array.storage()),
      array.storage() == Storage::kRowSparse ? indices : part_to_python(array.offsets()), indices,
      part_to_python(array.values()), to_tuple(array.shape()));
}

/// Returns the outputs, unless they were given.
nb::list evaluate(std::string_view name, const nb::sequence& inputs, const nb::sequence& outputs,
                  HostThreads* threads) {
  const ScopedExecutor borrowed(threads);
  constexpr std::array kInputNames{"a", "b", "grad"};
  OperandReader reader(name);
  Arguments arguments;
  for (const nb::handle input : inputs) {
    const size_t place = std::min(arguments.inputs.size(), kInputNames.size() - 1);
    arguments.inputs.emplace_back(AnyArrayInput{reader.operand(kInputNames[place], input)});
  }
  std::vector<AnyArray> given;
  for (const nb::handle output : outputs) {
    given.push_back(reader.operand("out", output));
  }
  nb::list results;
  for (const AnyArray& result : without_gil([&] {
         // An update in place is not left half done.
         const ScopedInterrupts interrupts(given.empty() ? Interrupts::current() : nullptr);
         return registry().evaluate(name, arguments, given);
       })) {
    if (given.empty()) results.append(result_to_python(result));
  }
  return results;
}

void check_sparse(std::string_view who, std::string_view name, nb::handle parts) {
  OperandReader reader(who);
  const AnyArray array = reader.operand(name, parts);
  without_gil([&] { return sparse::checked({who, name}, array); });
}

nb::object to_storage(std::string_view who, std::string_view name, nb::handle value, int storage) {
  OperandReader reader(who);
  const AnyArray array = reader.operand(name, value);
  return result_to_python(without_gil([&]() -> AnyArray {
    if (storage == static_cast<int>(Storage::kDense)) return sparse::to_dense({who, name}, array);
    if (storage == static_cast<int>(Storage::kCsr)) return sparse::to_csr({who, name}, array);
    return sparse::to_row_sparse({who, name}, array);
  }));
}

nb::object from_coordinates(std::string_view who, std::string_view name, nb::handle rows,
                            nb::handle columns, nb::handle values,
                            const std::vector<int64_t>& shape) {
  OperandReader reader(who);
  const std::array parts{reader.elements(name, rows), reader.elements(name, columns),
                         reader.elements(name, values)};
  return result_to_python(without_gil([&] {
    return allocating_for(who, [&] {
      return sparse::csr_from_coordinates({who, name}, parts[0], parts[1], parts[2], Dims(shape));
    });
  }));
}

nb::object copy_to_device(nb::handle value, std::string_view device) {
  OperandReader reader("to_device");
  const AnyArray array = reader.operand("x", value);
  return result_to_python(without_gil([&] {
    return allocating_for("to_device", [&] { return parts_to_device(array, find_device(device)); });
  }));
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("evaluate", evaluate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("to_device", copy_to_device);
  module.def("check_sparse", check_sparse);
  module.def("to_storage", to_storage);
  module.def("csr_from_coordinates", from_coordinates);
}

}  // namespace oarlock::python
