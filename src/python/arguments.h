// Reading the arguments of a call that need no conversion, in a fraction of a microsecond.
#pragma once

#include <nanobind/nanobind.h>

#include "core/contract.h"
#include "oarlock/registry.h"

namespace oarlock::python {

/// What Python knows as an Operator. No contract or registry is ever destroyed.
struct BoundOperator {
  /// A built-in one has none of its own, as a plug-in may bring it new kernels.
  [[nodiscard]] const std::vector<Backend>& backends() const {
    return (library != nullptr ? *library : registry()).backends();
  }

  const Contract* op;
  const Registry* library = nullptr;
};

/// It must be destroyed with the GIL held, and not before the call has run.
class ArgumentReader {
 public:
  explicit ArgumentReader(const Contract& op) : op_(op) {}
  /// For arrays that are Outlines, whose views must never be read. `guess` makes a size an integer.
  ArgumentReader(const Contract& op, nanobind::handle guess) : op_(op), guess_(guess) {}

  /// Takes inputs and then attributes. False unless each is None, one of our own objects, what
  /// read_array takes, a value of the attribute's own type or, where the definition has a list, a
  /// list or tuple of those.
  bool read(const nanobind::tuple& values);
  /// The same, for values that have been converted.
  Arguments require(const nanobind::tuple& values, nanobind::handle unwanted);

  Arguments arguments;

 private:
  bool read_input(const Operand& operand, nanobind::handle value);
  std::optional<AnyArray> read_one(const Operand& operand, nanobind::handle value);
  bool read_attribute(const AttributeSlot& slot, nanobind::handle value);
  void read_long_integers(const nanobind::tuple& values);

  const Contract& op_;
  nanobind::handle guess_;
  /// The items of lists, which another thread could take out.
  std::vector<nanobind::object> held_;
  std::vector<size_t> long_integers_;
};

}  // namespace oarlock::python
