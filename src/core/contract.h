// Holding a call to its operator's definition.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "oarlock/operator.h"

namespace oarlock {

/// A call whose arguments fit the contract. Making one throws if they do not.
class CheckedCall {
 public:
  CheckedCall(const Operator& op, const Arguments& arguments);

  /// The element type that picks the kernel.
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::vector<TensorType> output_types() const;

  /// The call as a kernel sees it, given outputs of output_types().
  [[nodiscard]] KernelCall for_kernel(std::span<const MutableTensorView> outputs) const;

 private:
  struct Binding {
    int64_t size = 0;
    int input = -1;  ///< the first input that had this dimension
  };

  void check_kind(int input);
  void check_rank(int input);
  void bind_stack(int input);
  void bind_sizes(int input);
  [[nodiscard]] int dimension_index(std::string_view name) const;
  [[nodiscard]] Dims full_shape(const Operand& operand) const;

  const Operator& op_;
  const Arguments& arguments_;
  DType dtype_;
  std::vector<Binding> bindings_;
  /// How many leading dimensions the first input leaves out.
  int omitted_ = 0;
  /// The batch dimensions of operands that are stacked.
  Dims stack_;
};

/// Likewise, for an operator that has a rule.
struct RuledCall {
  RuledCall(const Operator& op, const Arguments& given);

  /// With every input an AnyArray.
  Arguments arguments;
  Device device;
  CallTypes types;
};

inline const AnyArray& array_of(const Input& input) {
  return std::get<AnyArrayInput>(input).array;
}

/// The shape of a tensor, a pattern or a packed weight.
const Dims& shape_of(const Input& input);

}  // namespace oarlock
