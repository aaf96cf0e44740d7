// Operators, their arguments and their back ends, for programs that call them by name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/packed_weight.h"
#include "oarlock/pattern.h"
#include "oarlock/tensor.h"

namespace oarlock {

namespace detail {
class Call;
struct Contract;
}  // namespace detail

struct TensorList {
  std::vector<TensorView> tensors;
};

/// An argument. The empty state is an optional one left out.
using Input = std::variant<std::monostate, AnyArray, Pattern, PackedWeight, TensorList>;
using Attribute =
    std::variant<std::monostate, double, std::string, bool, int64_t, std::vector<double>,
                 std::vector<std::string>, std::vector<bool>, std::vector<int64_t>>;

/// A call's inputs and attributes, in the order of the definition. Either list may stop short of
/// optional ones, so an operator can gain more.
struct Arguments {
  std::vector<Input> inputs;
  std::vector<Attribute> attributes;
  /// The names of outputs to leave out of the results, and to skip if the kernel can.
  std::vector<std::string> unwanted{};
};

struct TensorType {
  DType dtype;
  Dims shape;
  Storage storage = Storage::kDense;
  /// Whether the kernel settles the shape: its sizes of -1 or, if it has none at all, the rank too.
  bool is_open = false;
};

struct Operator {
  std::string name;
  std::shared_ptr<const detail::Contract> contract;
};

/// Holds the arguments to the contract, and says what the results will be. Reads no values.
OARLOCK_API std::vector<TensorType> infer_outputs(const Operator& op, const Arguments& arguments);

struct Kernel {
  std::string op;
  DType dtype;
  std::function<void(detail::Call&)> run;
  /// The opt-ins that it honours, and "y=None" for each output y that it can skip.
  std::vector<std::string> accepts{};
};

/// A set of kernels for one kind of device, such as "avx2" or "reference".
struct Backend {
  std::string name;
  Device::Kind device = Device::Kind::kCpu;
  std::vector<Kernel> kernels;
};

}  // namespace oarlock
