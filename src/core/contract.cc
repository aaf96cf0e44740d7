#include "core/contract.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/sparse/checks.h"

namespace oarlock {
namespace {

int full_rank(const Operand& operand) {
  return static_cast<int>(operand.dims.size());
}

/// Such as "[H, Lq, D]", with the first `omitted` dimensions left out.
std::string spell(const Operand& operand, int omitted) {
  return concat(operand.stacked ? "[..., " : "[",
                join(std::span(operand.dims).subspan(omitted), ", "), "]");
}

std::string spell_all(const Operand& operand) {
  std::string text = spell(operand, 0);
  for (int omitted = 1; omitted <= operand.leading; ++omitted) {
    text += concat(omitted == operand.leading ? " or " : ", ", spell(operand, omitted));
  }
  return text;
}

void check_attribute(const Operator& op, const AttributeSlot& slot, const Attribute& given,
                     DType dtype) {
  const bool wants_text = slot.kind == AttributeSlot::Kind::kText;
  if (const auto* text = std::get_if<std::string>(&given); text != nullptr && !wants_text) {
    fail<TypeError>(op.name, slot.name, " is '", *text, "', but must be a real number");
  }
  const auto* number = std::get_if<double>(&given);
  if (number == nullptr) return;
  if (wants_text) fail<TypeError>(op.name, slot.name, " is ", *number, ", but must be a string");
  const double largest =
      dtype == kFloat64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  if (!(std::abs(*number) <= largest)) {
    fail(op.name, slot.name, " is ", *number, ", but must be a finite ", dtype);
  }
}

DType promoted(const Operator& op, DType dtype) {
  return op.promotes_integers && (dtype.is_integer() || dtype == kBool) ? kFloat64 : dtype;
}

DType type_of(const Operand& output, DType dtype) {
  if (output.kind == Operand::Kind::kCodes) return kInt32;
  return output.kind == Operand::Kind::kReals ? real_type(dtype) : dtype;
}

void check_counts(const Operator& op, const Arguments& arguments) {
  if (arguments.inputs.size() != op.inputs.size() ||
      arguments.attributes.size() != op.attributes.size()) {
    fail<TypeError>(op.name, "takes ", op.inputs.size(), " inputs and ", op.attributes.size(),
                    " attributes, but got ", arguments.inputs.size(), " and ",
                    arguments.attributes.size());
  }
}

const char* kind_of(const Input& input) {
  constexpr std::array kKinds{"missing", "an array", "a Pattern", "a PackedWeight", "an AnyArray"};
  return kKinds[input.index()];
}

}  // namespace

const Dims& shape_of(const Input& input) {
  if (const auto* tensor = std::get_if<TensorView>(&input)) return tensor->shape();
  if (const auto* packed = std::get_if<PackedWeight>(&input)) return packed->shape();
  return std::get<Pattern>(input).shape();
}

CheckedCall::CheckedCall(const Operator& op, const Arguments& arguments)
    : op_(op), arguments_(arguments), bindings_(op.dimensions.size()) {
  check_counts(op, arguments);
  for (int input = 0; input < std::ssize(op.inputs); ++input) {
    const bool absent = std::holds_alternative<std::monostate>(arguments.inputs[input]);
    if (absent && op.inputs[input].optional) continue;
    check_kind(input);
    if (op.inputs[input].stacked) {
      bind_stack(input);
    } else {
      check_rank(input);
    }
    bind_sizes(input);
  }
  for (size_t place = 0; place < op.attributes.size(); ++place) {
    check_attribute(op, op.attributes[place], arguments.attributes[place], dtype_);
  }
  if (op.check != nullptr) op.check(op, arguments);
}

void CheckedCall::check_kind(int input) {
  const Operand& operand = op_.inputs[input];
  const Input& given = arguments_.inputs[input];
  const auto* tensor = std::get_if<TensorView>(&given);
  const auto* packed = std::get_if<PackedWeight>(&given);
  const bool wants_pattern = operand.kind == Operand::Kind::kPattern;
  const bool takes_packed = operand.kind == Operand::Kind::kWeight;
  if (wants_pattern ? !std::holds_alternative<Pattern>(given)
                    : tensor == nullptr && !(takes_packed && packed != nullptr)) {
    fail<TypeError>(op_.name, operand.name, " is ", kind_of(given), ", but must be ",
                    wants_pattern ? "a Pattern" : "an array",
                    takes_packed ? " or a PackedWeight" : "");
  }
  if (wants_pattern) return;

  const std::string& first_name = op_.inputs[0].name;
  const auto& first = std::get<TensorView>(arguments_.inputs[0]);
  if (tensor != nullptr && tensor->device() != first.device()) {
    fail<DeviceError>(op_.name, operand.name, " is on ", tensor->device(), ", but ", first_name,
                      " is on ", first.device());
  }
  if (operand.kind == Operand::Kind::kMask) return check_mask_type(op_.name, operand.name, *tensor);
  const DType dtype = promoted(op_, tensor != nullptr ? tensor->dtype() : packed->dtype());
  if (input == 0) dtype_ = dtype;
  if (std::find(op_.dtypes.begin(), op_.dtypes.end(), dtype) == op_.dtypes.end()) {
    fail<TypeError>(op_.name, operand.name, " is ", dtype, ", but must be ",
                    op_.promotes_integers ? concat(join(op_.dtypes, ", "), " or integers")
                                          : join(op_.dtypes, " or "));
  }
  if (dtype != dtype_) {
    fail<TypeError>(op_.name, operand.name, tensor != nullptr ? " is " : " was packed from ", dtype,
                    ", but ", first_name, " is ", first.dtype(), ", and they must be of one type");
  }
}

void CheckedCall::bind_stack(int input) {
  const Operand& operand = op_.inputs[input];
  const Dims& shape = shape_of(arguments_.inputs[input]);
  if (shape.size() < full_rank(operand)) {
    fail(op_.name, operand.name, " is ", shape, ", but must be ", spell(operand, 0));
  }
  const Dims stack = leading_dims(shape, full_rank(operand));
  if (input == 0) stack_ = stack;
  if (stack != stack_) {
    fail(op_.name, operand.name, " is ", shape, ", but must start with ", stack_, ", as ",
         op_.inputs[0].name, " is ", shape_of(arguments_.inputs[0]));
  }
}

void CheckedCall::check_rank(int input) {
  const Operand& operand = op_.inputs[input];
  const Dims& shape = shape_of(arguments_.inputs[input]);
  const int omitted = full_rank(operand) - shape.size();
  if (input == 0) omitted_ = omitted;
  if (input == 0 || operand.broadcasts) {
    if (omitted < 0 || omitted > operand.leading) {
      fail(op_.name, operand.name, " is ", shape, ", but must be ", spell_all(operand));
    }
  } else if (const int wanted = std::min(omitted_, operand.leading); omitted != wanted) {
    const std::string reason =
        concat(", as ", op_.inputs[0].name, " is ", shape_of(arguments_.inputs[0]));
    fail(op_.name, operand.name, " is ", shape, ", but must be ", spell(operand, wanted),
         operand.leading > 0 ? reason : "");
  }
}

void CheckedCall::bind_sizes(int input) {
  const Operand& operand = op_.inputs[input];
  const Dims& shape = shape_of(arguments_.inputs[input]);
  const int omitted = full_rank(operand) - shape.size();
  for (int axis = 0; axis < full_rank(operand); ++axis) {
    const int64_t size = axis < omitted ? 1 : shape[axis - omitted];
    if (operand.broadcasts && axis < operand.leading && size == 1) continue;
    const int index = dimension_index(operand.dims[axis]);
    const Dimension& dimension = op_.dimensions[index];
    Binding& binding = bindings_[index];
    if (binding.input < 0) binding = {size, input};
    if (size == binding.size && size <= dimension.limit) continue;

    const std::string found =
        concat(operand.name, "'s ", dimension.meaning, " (", dimension.name, ") is ", size);
    if (size == binding.size) {
      fail(op_.name, found, ", above the limit of ", dimension.limit, " (", operand.name, " is ",
           shape, ")");
    }
    if (binding.input == input) {
      fail(op_.name, operand.name, " is ", shape, ", but must be square: ", spell(operand, 0));
    }
    const std::string& other = op_.inputs[binding.input].name;
    fail(op_.name, found, ", but ", other, "'s is ", binding.size, " (", other, " is ",
         shape_of(arguments_.inputs[binding.input]), ", ", operand.name, " is ", shape, ")");
  }
}

int CheckedCall::dimension_index(std::string_view name) const {
  for (int index = 0; index < std::ssize(op_.dimensions); ++index) {
    if (op_.dimensions[index].name == name) return index;
  }
  fail(op_.name, "the definition uses the dimension ", name, ", but does not declare it");
}

Dims CheckedCall::full_shape(const Operand& operand) const {
  Dims shape = operand.stacked ? stack_ : Dims();
  for (const std::string& name : operand.dims) {
    shape.push_back(bindings_[dimension_index(name)].size);
  }
  return shape;
}

std::vector<TensorType> CheckedCall::output_types() const {
  std::vector<TensorType> types;
  types.reserve(op_.outputs.size());
  for (const Operand& output : op_.outputs) {
    const Dims shape = full_shape(output);
    types.push_back(
        {type_of(output, dtype_), shape.slice(std::min(omitted_, output.leading), shape.size())});
  }
  return types;
}

KernelCall CheckedCall::for_kernel(std::span<const MutableTensorView> outputs) const {
  KernelCall call{arguments_, {}};
  for (size_t input = 0; input < op_.inputs.size(); ++input) {
    if (auto* tensor = std::get_if<TensorView>(&call.arguments.inputs[input])) {
      *tensor = broadcast_to(*tensor, full_shape(op_.inputs[input]));
    }
  }
  call.outputs.reserve(outputs.size());
  for (size_t output = 0; output < outputs.size(); ++output) {
    call.outputs.push_back(broadcast_to(outputs[output], full_shape(op_.outputs[output])));
  }
  return call;
}

RuledCall::RuledCall(const Operator& op, const Arguments& given) : arguments(given) {
  check_counts(op, arguments);
  const std::string* placed = nullptr;
  for (size_t place = 0; place < op.inputs.size(); ++place) {
    const std::string& name = op.inputs[place].name;
    Input& input = arguments.inputs[place];
    if (const auto* tensor = std::get_if<TensorView>(&input)) input = AnyArrayInput{*tensor};
    if (!std::holds_alternative<AnyArrayInput>(input)) {
      fail<TypeError>(op.name, name, " is ", kind_of(input), ", but must be a number or an array");
    }
    const AnyArray& array = array_of(input);
    sparse::check_parts({op.name, name}, array);
    if (array.is_number()) continue;
    const Device own = array.values().device();
    if (placed != nullptr && own != device) {
      fail<DeviceError>(op.name, name, " is on ", own, ", but ", *placed, " is on ", device);
    }
    device = own;
    placed = &name;
  }
  types = op.rule(op, arguments);
}

std::vector<TensorType> infer_outputs(const Operator& op, const Arguments& arguments) {
  if (op.rule != nullptr) return RuledCall(op, arguments).types.outputs;
  return CheckedCall(op, arguments).output_types();
}

}  // namespace oarlock
