// Reading the arguments of a call that need no conversion, in a fraction of a microsecond.
#pragma once

#include <nanobind/nanobind.h>

#include "oarlock/operator.h"
#include "python/numpy.h"

namespace oarlock::python {

/// Nothing, unless it is one of Python's own numbers.
std::optional<AnyArray> read_number(nanobind::handle value);

/// It keeps the arrays' memory in place, and must be destroyed with the GIL held.
class PlainArguments {
 public:
  enum class Arrays {
    kOwn,       ///< NumPy's and ours
    kCapsules,  ///< those, and DLPack's capsules, which the caller must keep
    kOutlines,  ///< pairs of a type's name and a shape, whose views must never be read
  };

  explicit PlainArguments(Arrays form = Arrays::kOwn) : form_(form) {}

  /// Takes inputs and then attributes. False unless each is None, one of our own objects, an
  /// aligned array of numbers in the machine's byte order, a number where the definition takes any
  /// operand, a value of the attribute's own type or, where it has one, a list or tuple of those.
  bool read(const Operator& op, const nanobind::tuple& values);

  [[nodiscard]] const Arguments& get() const { return arguments_; }

 private:
  bool read_input(std::string_view who, const Operand& operand, nanobind::handle value);
  std::optional<Elements> read_array(std::string_view who, std::string_view name,
                                     nanobind::handle value);
  bool read_own_object(nanobind::handle value);
  bool read_attribute(const AttributeSlot& slot, nanobind::handle value);

  Arrays form_;
  Arguments arguments_;
  HeldArrays arrays_;
};

}  // namespace oarlock::python
