#include "core/contract.h"

#include <algorithm>

#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"

namespace oarlock {
namespace {

int full_rank(const Operand& operand) {
  return static_cast<int>(operand.dims.size());
}

/// Such as "[H, Lq, D]", with the first `omitted` dimensions left out.
std::string spell(const Operand& operand, int omitted) {
  return concat("[", join(std::span(operand.dims).subspan(omitted), ", "), "]");
}

std::string spell_all(const Operand& operand) {
  std::string text = spell(operand, 0);
  for (int omitted = 1; omitted <= operand.leading; ++omitted) {
    text += concat(omitted == operand.leading ? " or " : ", ", spell(operand, omitted));
  }
  return text;
}

}  // namespace

const Dims& shape_of(const Input& input) {
  const auto* tensor = std::get_if<TensorView>(&input);
  return tensor != nullptr ? tensor->shape() : std::get<Pattern>(input).shape();
}

CheckedCall::CheckedCall(const Operator& op, const Arguments& arguments)
    : op_(op), arguments_(arguments), bindings_(op.dimensions.size()) {
  if (arguments.inputs.size() != op.inputs.size() ||
      arguments.attributes.size() != op.attributes.size()) {
    fail<TypeError>(op.name, "takes ", op.inputs.size(), " inputs and ", op.attributes.size(),
                    " attributes, but got ", arguments.inputs.size(), " and ",
                    arguments.attributes.size());
  }
  for (int input = 0; input < std::ssize(op.inputs); ++input) {
    const bool absent = std::holds_alternative<std::monostate>(arguments.inputs[input]);
    if (absent && op.inputs[input].optional) continue;
    check_kind(input);
    if (input == 0) omitted_ = full_rank(op.inputs[0]) - shape_of(arguments.inputs[0]).size();
    check_rank(input);
    bind_sizes(input);
  }
  if (op.check != nullptr) op.check(op, arguments);
}

void CheckedCall::check_kind(int input) const {
  const Operand& operand = op_.inputs[input];
  const Input& given = arguments_.inputs[input];
  const auto* tensor = std::get_if<TensorView>(&given);
  const bool is_pattern = std::holds_alternative<Pattern>(given);
  const bool wants_pattern = operand.kind == Operand::Kind::kPattern;
  if (wants_pattern ? !is_pattern : tensor == nullptr) {
    const char* came = is_pattern ? "a Pattern" : "missing";
    fail<TypeError>(op_.name, operand.name, " is ", tensor != nullptr ? "an array" : came,
                    ", but must be ", wants_pattern ? "a Pattern" : "an array");
  }
  if (wants_pattern) return;

  const std::string& first_name = op_.inputs[0].name;
  const auto& first = std::get<TensorView>(arguments_.inputs[0]);
  if (tensor->device() != first.device()) {
    fail<DeviceError>(op_.name, operand.name, " is on ", tensor->device(), ", but ", first_name,
                      " is on ", first.device());
  }
  if (operand.kind == Operand::Kind::kMask) return check_mask_type(op_.name, operand.name, *tensor);
  if (std::find(op_.dtypes.begin(), op_.dtypes.end(), tensor->dtype()) == op_.dtypes.end()) {
    fail<TypeError>(op_.name, operand.name, " is ", tensor->dtype(), ", but must be ",
                    join(op_.dtypes, " or "));
  }
  if (tensor->dtype() != first.dtype()) {
    fail<TypeError>(op_.name, operand.name, " is ", tensor->dtype(), ", but ", first_name, " is ",
                    first.dtype(), ", and they must be of one type");
  }
}

void CheckedCall::check_rank(int input) const {
  const Operand& operand = op_.inputs[input];
  const Dims& shape = shape_of(arguments_.inputs[input]);
  const int omitted = full_rank(operand) - shape.size();
  if (input == 0 || operand.broadcasts) {
    if (omitted < 0 || omitted > operand.leading) {
      fail(op_.name, operand.name, " is ", shape, ", but must be ", spell_all(operand));
    }
  } else if (const int wanted = std::min(omitted_, operand.leading); omitted != wanted) {
    fail(op_.name, operand.name, " is ", shape, ", but must be ", spell(operand, wanted), ", as ",
         op_.inputs[0].name, " is ", shape_of(arguments_.inputs[0]));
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
  Dims shape;
  for (const std::string& name : operand.dims) {
    shape.push_back(bindings_[dimension_index(name)].size);
  }
  return shape;
}

std::vector<TensorType> CheckedCall::output_types() const {
  const DType dtype = std::get<TensorView>(arguments_.inputs[0]).dtype();
  std::vector<TensorType> types;
  types.reserve(op_.outputs.size());
  for (const Operand& output : op_.outputs) {
    const int omitted = std::min(omitted_, output.leading);
    types.push_back({dtype, full_shape(output).slice(omitted, full_rank(output))});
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

std::vector<TensorType> infer_outputs(const Operator& op, const Arguments& arguments) {
  return CheckedCall(op, arguments).output_types();
}

}  // namespace oarlock
