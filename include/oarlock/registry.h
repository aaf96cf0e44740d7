// Calling operators by name: the one way down to a kernel.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "oarlock/export.h"
#include "oarlock/operator.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// Operators, and the back ends that run them. It never changes, so any thread may use it.
class OARLOCK_API Registry {
 public:
  /// A call goes to the first of `backends` that has a kernel for its device and element type,
  /// which accepts the opt-ins that it uses.
  Registry(std::vector<Operator> operators, std::vector<Backend> backends);

  [[nodiscard]] const std::vector<Operator>& operators() const { return operators_; }
  [[nodiscard]] const std::vector<Backend>& backends() const { return backends_; }
  [[nodiscard]] const Operator& find(std::string_view name) const;

  /// The same operators on one back end alone, to test or to time it.
  [[nodiscard]] Registry only(std::string_view backend) const;

  /// Checks the arguments, picks a kernel and runs it. An output that is a list takes one place in
  /// the results for each of its tensors, and one that is absent or unwanted takes none.
  ///
  /// If `outputs` are given, it writes their values and returns them. They may have any strides,
  /// but share no memory with each other or an input, unless the operator works in place.
  std::vector<AnyArray> evaluate(std::string_view name, Arguments arguments,
                                 std::span<const AnyArray> outputs = {}) const;

  /// The same, for dense results.
  [[nodiscard]] std::vector<Tensor> call(std::string_view name, Arguments arguments) const;
  void call(std::string_view name, Arguments arguments,
            std::span<const MutableTensorView> outputs) const;

 private:
  std::vector<Operator> operators_;
  std::vector<Backend> backends_;
};

/// The built-in operators, on every back end that this machine can run, best first.
/// Loading a plug-in makes a new one, and leaves those that it gave before as they were.
OARLOCK_API const Registry& registry();

}  // namespace oarlock
