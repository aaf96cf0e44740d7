#include "plugins/calls.h"

#include <algorithm>
#include <array>

#include "base/message.h"
#include "core/contract.h"
#include "core/drivers.h"
#include "core/layout.h"
#include "oarlock/device.h"
#include "plugins/errors.h"
#include "plugins/host.h"
#include "plugins/staging.h"

namespace oarlock::plugins {
namespace {

constexpr size_t kSparseParts = 3;
constexpr Dims kNoShape;

int32_t kind_of(Storage storage) {
  constexpr std::array kKinds{OARLOCK_TENSOR, OARLOCK_CSR, OARLOCK_CSC, OARLOCK_ROW_SPARSE};
  return kKinds.at(static_cast<size_t>(storage));
}

bool is_list(const Operator& op, const Operand& output) {
  return !output.like.empty() && op.inputs[model_of(op, output)].is_list;
}

bool fits(const Dims& shape, const TensorType& declared) {
  if (declared.is_open && declared.shape.size() == 0) return true;
  return std::equal(shape.begin(), shape.end(), declared.shape.begin(), declared.shape.end(),
                    [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; });
}

size_t most_parts(const Operator& op, const Arguments& arguments) {
  size_t parts = 0;
  for (const Input& input : arguments.inputs) {
    const bool is_tensors = std::holds_alternative<TensorList>(input) || !tensors_of(input).empty();
    parts += is_tensors ? tensors_of(input).size() : kSparseParts;
  }
  for (const Operand& output : op.outputs) {
    parts += op.rule != nullptr ? kSparseParts : tensor_count(op, arguments, output);
  }
  return parts;
}

}  // namespace

AbiCall::AbiCall(const Operator& op, const Arguments& arguments, DType type, Device where,
                 size_t parts)
    : OarlockCall{},
      op_(op),
      given_(arguments),
      device_(where),
      arguments_(op.inputs.size() + op.outputs.size()),
      views_(parts),
      parts_(parts),
      attributes_(op.attributes.size()),
      made_(op.outputs.size()) {
  size = sizeof(OarlockCall);
  host = &plugins::host();
  dtype = to_abi(type);
  device = to_abi(where);
  num_inputs = static_cast<int32_t>(op.inputs.size());
  num_outputs = static_cast<int32_t>(op.outputs.size());
  num_attributes = static_cast<int32_t>(op.attributes.size());
}

AbiCall::AbiCall(const KernelCall& call, DType type, bool takes_strides)
    : AbiCall(*call.op, call.arguments, type, call.device, most_parts(*call.op, call.arguments)) {
  kernel_call_ = &call;
  if (call.ruled != nullptr) output_types_ = call.ruled->types.outputs;
  if (call.open != nullptr) output_types_ = call.open->types;
  takes_strides_ = takes_strides;
  stream = current_stream(device_);
}

AbiCall::AbiCall(const Operator& op, const Arguments& arguments, Device where, CallTypes& types)
    : AbiCall(op, arguments, types.dtype, where, most_parts(op, arguments)) {
  rule_types_ = &types;
  output_types_ = types.outputs;
}

void AbiCall::run(OarlockFunction function, void* own_context) {
  for (size_t place = 0; place < op_.inputs.size(); ++place) {
    add_input(op_.inputs[place], given_.inputs[place]);
  }
  add_outputs();
  add_attributes();
  context = own_context;
  inputs = arguments_.data();
  outputs = inputs + num_inputs;
  attributes = attributes_.data();
  const CurrentDevice current(kernel_call_ != nullptr ? device_ : Device{});
  raise(op_.name, function(this));
  if (kernel_call_ != nullptr) finish();
}

OarlockArgument& AbiCall::add_argument(const Operand& operand, int32_t kind, DType type,
                                       const Dims& shape) {
  return arguments_.add(OarlockArgument{operand.name.c_str(), kind, to_abi(type), shape.size(),
                                        shape.begin(), 0, nullptr});
}

void AbiCall::add_part(OarlockArgument& argument, const TensorView& view) {
  TensorView& kept = views_.add(view);
  // A kernel may count on a row-major tensor's strides, even along single steps.
  if (has_single_steps(view.shape()) && is_row_major(view)) {
    kept = view.with_layout(view.shape(), row_major_strides(view.shape()));
  }
  OarlockTensor& part = parts_.add(to_abi(kept));
  if (rule_types_ != nullptr) part.data = nullptr;
  if (argument.num_parts++ == 0) argument.parts = &part;
}

void AbiCall::add_staged(OarlockArgument& argument, const Operand& operand,
                         const TensorView& view) {
  if (operand.kind != Operand::Kind::kFixed || view.dtype() == operand.dtype) {
    add_staged(argument, view);
  } else if (rule_types_ != nullptr) {
    add_part(argument, {view.handle(), 0, device_, operand.dtype, view.shape(), view.strides()});
  } else {
    add_part(argument,
             copies_.emplace_back(with_index_type(op_.name, operand.name, view, operand.dtype)));
  }
}

void AbiCall::add_staged(OarlockArgument& argument, const TensorView& view) {
  if (takes_strides_ || is_row_major(view)) return add_part(argument, view);
  add_part(argument, copies_.emplace_back(to_device(view, view.device())));
}

void AbiCall::add_sparse_parts(OarlockArgument& argument, const AnyArray& array) {
  const bool has_offsets = array.storage() != Storage::kRowSparse;
  add_staged(argument, has_offsets ? array.offsets() : array.indices().with_layout({0}, {1}));
  add_staged(argument, array.indices());
  add_staged(argument, array.values());
}

void AbiCall::add_input(const Operand& operand, const Input& input) {
  const auto add_defined = [&](int32_t kind, DType type, const auto& whole) {
    OarlockArgument& argument = add_argument(operand, kind, type, whole.shape());
    for (const Tensor& part : defining_tensors(whole, device_)) {
      add_part(argument, part);
    }
  };
  if (const auto* tensor = std::get_if<TensorView>(&input)) {
    OarlockArgument& argument = add_argument(operand, OARLOCK_TENSOR, {}, tensor->shape());
    add_staged(argument, operand, *tensor);
    argument.dtype = argument.parts->dtype;
  } else if (const auto* pattern = std::get_if<Pattern>(&input)) {
    add_defined(OARLOCK_PATTERN, kBool, *pattern);
  } else if (const auto* weight = std::get_if<PackedWeight>(&input)) {
    add_defined(OARLOCK_PACKED_WEIGHT, weight->dtype(), *weight);
    packed_compute_ = to_string(weight->compute());
  } else if (const auto* any = std::get_if<AnyArrayInput>(&input)) {
    const AnyArray& array = any->array;
    OarlockArgument& argument =
        add_argument(operand, array.is_number() ? OARLOCK_NUMBER : kind_of(array.storage()),
                     array.dtype(), array.shape());
    if (array.is_sparse()) return add_sparse_parts(argument, array);
    add_staged(argument, array.values());
  } else {
    const int32_t kind = tensors_of(input).empty() ? OARLOCK_ABSENT : OARLOCK_LIST;
    OarlockArgument& argument = add_argument(operand, kind, {}, kNoShape);
    for (const TensorView& item : tensors_of(input)) {
      add_staged(argument, operand, item);
    }
  }
}

void AbiCall::add_outputs() {
  size_t first = 0;
  for (const Operand& operand : op_.outputs) {
    const size_t count = tensor_count(op_, given_, operand);
    made_.add(first);
    if (count == 0 || (rule_types_ != nullptr && is_list(op_, operand))) {
      add_argument(operand, OARLOCK_ABSENT, {}, kNoShape);
    } else if (op_.rule != nullptr) {
      add_ruled_output(operand, output_types_[first]);
    } else if (rule_types_ != nullptr || (!output_types_.empty() && output_types_[first].is_open)) {
      add_unmade_output(operand, output_types_[first]);
    } else {
      add_allocated_output(operand, std::span(kernel_call_->outputs).subspan(first, count));
    }
    first += count;
  }
}

OarlockArgument& AbiCall::add_unmade_output(const Operand& operand, const TensorType& type) {
  return add_argument(operand, OARLOCK_ABSENT, type.dtype, type.shape);
}

void AbiCall::add_ruled_output(const Operand& operand, const TensorType& type) {
  OarlockArgument& argument = add_unmade_output(operand, type);
  argument.kind = kind_of(type.storage);
  if (type.storage != Storage::kDense) return;
  add_part(argument, made_.back().array.emplace(Tensor(type.dtype, type.shape, device_)).values());
}

void AbiCall::add_allocated_output(const Operand& operand,
                                   std::span<const MutableTensorView> views) {
  OarlockArgument& argument =
      is_list(op_, operand)
          ? add_argument(operand, OARLOCK_LIST, {}, kNoShape)
          : add_argument(operand, OARLOCK_TENSOR, views[0].dtype(), views[0].shape());
  for (const MutableTensorView& view : views) {
    if (const TensorView readable = view; is_row_major(readable)) {
      add_part(argument, readable);
    } else {
      const Tensor stand_in(view.dtype(), view.shape(), device_);
      add_part(argument, stand_ins_.emplace_back(stand_in, view).first);
    }
  }
}

void AbiCall::add_attributes() {
  for (size_t place = 0; place < op_.attributes.size(); ++place) {
    const AttributeSlot& slot = op_.attributes[place];
    const bool is_weights = packed_compute_.index() != 0 && slot.name == "compute";
    attributes_.add(
        attribute_writer_.write(slot, is_weights ? packed_compute_ : given_.attributes[place]));
  }
}

void AbiCall::finish() {
  for (const auto& [written, wanted] : stand_ins_) {
    copy_within_device(written, wanted);
  }
  RuledOutputs* ruled = kernel_call_->ruled;
  const bool are_given = ruled != nullptr && !ruled->arrays.empty();
  for (size_t place = 0; place < op_.outputs.size(); ++place) {
    const Operand& operand = op_.outputs[place];
    const std::optional<AnyArray>& array = made_[place].array;
    if (ruled != nullptr ? !array : outputs[place].kind == OARLOCK_ABSENT && operand.like.empty()) {
      fail<Error>(op_.name, "the kernel did not make ", operand.name, ", whose size is up to it");
    }
    if (are_given) {
      write_into(op_.name, *array, ruled->arrays[place]);
    } else if (ruled != nullptr) {
      ruled->arrays.push_back(*array);
    }
  }
}

void AbiCall::scratch(OarlockDType type, int64_t count, const OarlockTensor** tensor) {
  if (count < 0) fail(op_.name, "the kernel asks for ", count, " elements of scratch");
  // A task on another thread does not know the caller's stream.
  std::optional<Loan> callers;
  if (kernel_call_ != nullptr && current_stream(device_) != stream) {
    callers.emplace(device_, stream, nullptr);
  }
  const Tensor memory(from_abi(op_.name, type), {count}, device_);
  const std::lock_guard lock(scratch_mutex_);
  auto& [kept, described] = scratch_.emplace_front(memory, OarlockTensor{});
  described = to_abi(kept);
  *tensor = &described;
}

void AbiCall::plan(int32_t place, int32_t kind, const OarlockPlanner* planner, const void** found) {
  const bool is_input = place >= 0 && place < num_inputs;
  const Input* input = is_input ? &given_.inputs[place] : nullptr;
  if (const auto* pattern = std::get_if<Pattern>(input)) {
    *found = plan_of(*pattern, device_, kind, *planner);
  } else if (const auto* weight = std::get_if<PackedWeight>(input)) {
    *found = plan_of(*weight, device_, kind, *planner);
  } else {
    fail(op_.name, "the kernel asks for a plan of what is no pattern or packed weight");
  }
}

OarlockArgument& AbiCall::output_at(int32_t place) {
  if (place < 0 || place >= num_outputs) fail(op_.name, "there is no output number ", place);
  return arguments_[num_inputs + place];
}

void AbiCall::make_output(int32_t place, OarlockDType type, int32_t rank, const int64_t* sizes) {
  OarlockArgument& argument = output_at(place);
  if (!op_.outputs[place].like.empty() || argument.kind != OARLOCK_ABSENT) {
    fail(op_.name, argument.name, "'s shape is already settled");
  }
  if (rank < 0 || rank > kMaxRank) {
    fail(op_.name, argument.name, " would have ", rank, " dimensions, above ", kMaxRank);
  }
  const size_t result = made_[place].first;
  const TensorType& declared = output_types_[result];
  const DType own = from_abi(op_.name, type);
  const Dims shape(std::span(sizes, rank));
  const bool is_rule = rule_types_ != nullptr;
  const auto is_negative = [is_rule](int64_t size) { return size < (is_rule ? -1 : 0); };
  if (!fits(shape, declared) || std::any_of(shape.begin(), shape.end(), is_negative)) {
    fail(op_.name, argument.name, " would be ", shape, ", but must ",
         fits(shape, declared) ? "have no negative size" : concat("be ", declared.shape));
  }
  if (is_rule) {
    const bool is_open = std::count(shape.begin(), shape.end(), -1) > 0;
    rule_types_->outputs[result] = {.dtype = own, .shape = shape, .is_open = is_open};
    argument.dtype = type;
    argument.ndim = rank;
    return;
  }
  if (own != declared.dtype) {
    fail<TypeError>(op_.name, argument.name, " would be ", own, ", but must be ", declared.dtype);
  }
  const Tensor& tensor = kernel_call_->open->tensors[result] = Tensor(own, shape, device_);
  argument.kind = OARLOCK_TENSOR;
  argument.ndim = rank;
  argument.shape = tensor.shape().begin();
  add_part(argument, tensor);
}

void AbiCall::make_sparse_output(int32_t place, OarlockDType index_type, int64_t entries) {
  OarlockArgument& argument = output_at(place);
  const DType index = from_abi(op_.name, index_type);
  if (argument.kind < OARLOCK_CSR || argument.num_parts > 0 ||
      (index != kInt32 && index != kInt64)) {
    fail(op_.name, argument.name, " must be sparse, be made once, and have int32 or int64 indices");
  }
  const TensorType& type = output_types_[place];
  const Dims& shape = type.shape;
  const Tensor indices(index, {entries}, device_);
  const bool has_offsets = type.storage != Storage::kRowSparse;
  const int64_t lines = type.storage == Storage::kCsc ? shape[1] : shape.size() == 1 ? 1 : shape[0];
  add_sparse_parts(
      argument,
      made_[place].array.emplace(
          type.storage, has_offsets ? Tensor(index, {lines + 1}, device_) : indices, indices,
          Tensor(type.dtype, Dims{entries} + shape.slice(1, has_offsets ? 1 : shape.size()),
                 device_),
          shape));
}

}  // namespace oarlock::plugins
