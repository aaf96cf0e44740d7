#include "plugins/calls.h"

#include <algorithm>
#include <array>

#include "base/message.h"
#include "core/drivers.h"
#include "core/layout.h"
#include "oarlock/device.h"
#include "plugins/errors.h"
#include "plugins/host.h"
#include "plugins/plans.h"

namespace oarlock::plugins {
namespace {

constexpr Dims kNoShape;

int32_t kind_of(Storage storage) {
  constexpr std::array kKinds{OARLOCK_TENSOR, OARLOCK_CSR, OARLOCK_CSC, OARLOCK_ROW_SPARSE};
  return kKinds.at(static_cast<size_t>(storage));
}

bool fits(const Dims& shape, const TensorType& declared) {
  if (declared.is_open && declared.shape.size() == 0) return true;
  return std::equal(shape.begin(), shape.end(), declared.shape.begin(), declared.shape.end(),
                    [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; });
}

size_t most_parts(const Call& call) {
  constexpr uint32_t kInParts = trait::kPattern | trait::kPackable | trait::kAnyStorage;
  size_t parts = 0;
  for_each_given(call.arguments.inputs,
                 [&](Given given) { parts += call.op.inputs[given.place].is(kInParts) ? 3 : 1; });
  for (const Result& result : call.results) {
    parts += result.type.storage == Storage::kDense ? 1 : 3;
  }
  return parts;
}

}  // namespace

AbiCall::AbiCall(Call& call, For whom, bool plans_on_host)
    : OarlockCall{},
      call_(call),
      whom_(whom),
      plans_on_host_(plans_on_host),
      arguments_(call.op.inputs.size() + call.op.outputs.size()),
      views_(most_parts(call)),
      parts_(most_parts(call)),
      attributes_(call.op.attributes.size()) {
  const Contract& op = call.op;
  size = sizeof(OarlockCall);
  host = &plugins::host();
  dtype = to_abi(call.dtype);
  device = to_abi(call.device);
  stream = is_rule() ? nullptr : current_stream(call.device);
  num_inputs = static_cast<int32_t>(op.inputs.size());
  num_outputs = static_cast<int32_t>(op.outputs.size());
  num_attributes = static_cast<int32_t>(op.attributes.size());
  inputs = arguments_.data();
  outputs = inputs + num_inputs;
  attributes = attributes_.data();
  for (int place = 0; place < num_inputs; ++place) {
    add_input(place);
  }
  for (const Operand& output : op.outputs) {
    add_output(output);
  }
  for (int place = 0; place < num_attributes; ++place) {
    attributes_.add(
        attribute_writer_.write(op.attributes[place], call.arguments.attributes[place]));
  }
}

void AbiCall::run(OarlockFunction function, void* own_context) {
  context = own_context;
  const CurrentDevice current(is_rule() ? Device{} : call_.device);
  raise(call_.op.name, function(this));
}

OarlockArgument& AbiCall::add_argument(const Operand& operand, int32_t kind, DType type,
                                       const Dims& shape) {
  return arguments_.add(OarlockArgument{operand.name.c_str(), kind, to_abi(type), shape.size(),
                                        shape.begin(), 0, nullptr});
}

void AbiCall::add_part(OarlockArgument& argument, const TensorView& view) {
  const bool is_plain = is_row_major(view);
  if (!is_plain && whom_ == For::kKernel) {
    return add_part(argument, copies_.emplace_back(to_device(view, view.device())));
  }
  TensorView& kept = views_.add(view);
  // A kernel may count on a row-major tensor's strides, even along single steps.
  if (is_plain && has_single_steps(view.shape())) {
    kept = view.with_layout(view.shape(), row_major_strides(view.shape()));
  }
  OarlockTensor& part = parts_.add(to_abi(kept));
  if (is_rule()) part.data = nullptr;
  if (argument.num_parts++ == 0) argument.parts = &part;
}

void AbiCall::add_parts(OarlockArgument& argument, const AnyArray& array) {
  if (array.is_sparse()) {
    const bool has_offsets = array.storage() != Storage::kRowSparse;
    add_part(argument, has_offsets ? array.offsets() : array.indices().with_layout({0}, {1}));
    add_part(argument, array.indices());
  }
  add_part(argument, array.values());
}

void AbiCall::add_input(int place) {
  const Operand& operand = call_.op.inputs[place];
  const Input& input = call_.arguments.inputs[place];
  const auto add_whole = [&](int32_t kind, DType type, const auto& whole) {
    OarlockArgument& argument = add_argument(operand, kind, type, whole.shape());
    if (is_rule() || plans_on_host_) return;
    for (const Tensor& part : defining_tensors(whole, call_.device)) {
      add_part(argument, part);
    }
  };
  // A rule comes before integers are converted, but is told the type that they will have.
  const auto convert_last_part = [&](DType given) {
    return parts_.back().dtype = to_abi(call_.converted_type(operand, given));
  };
  if (const auto* pattern = std::get_if<Pattern>(&input)) {
    add_whole(OARLOCK_PATTERN, kBool, *pattern);
  } else if (const auto* weight = std::get_if<PackedWeight>(&input)) {
    add_whole(OARLOCK_PACKED_WEIGHT, weight->dtype(), *weight);
  } else if (call_.shapes.is_unknown({place})) {
    static const std::vector<int64_t> kUnknownSizes(kMaxRank, -1);
    add_argument(operand, OARLOCK_PATTERN, kBool, call_.shapes.shape({place})).shape =
        kUnknownSizes.data();
  } else if (const auto* array = std::get_if<AnyArray>(&input)) {
    const int32_t kind = array->is_number() ? OARLOCK_NUMBER : kind_of(array->storage());
    OarlockArgument& argument = add_argument(operand, kind, {}, array->shape());
    add_parts(argument, *array);
    argument.dtype = convert_last_part(array->dtype());
  } else {
    const int count = item_count(input);
    OarlockArgument& argument =
        add_argument(operand, count == 0 ? OARLOCK_ABSENT : OARLOCK_LIST, {}, kNoShape);
    for (int item = 0; item < count; ++item) {
      const TensorView& tensor = std::get<TensorList>(input).tensors[item];
      add_part(argument, tensor);
      convert_last_part(tensor.dtype());
    }
  }
}

void AbiCall::add_output(const Operand& operand) {
  OarlockArgument& argument = add_argument(operand, OARLOCK_ABSENT, {}, kNoShape);
  argument.dtype = {};
  for (Result& result : call_.results) {
    if (result.operand != &operand || result.is_skipped) continue;
    const bool is_made = !is_rule() && !result.type.is_open;
    const bool is_item = result.model.item >= 0;
    if (is_made) argument.kind = is_item ? OARLOCK_LIST : kind_of(result.type.storage);
    const Dims* shape = &result.type.shape;
    if (is_made && result.type.storage == Storage::kDense) {
      add_part(argument, call_.memory(result, /*row_major=*/true));
      shape = &views_.back().shape();
    }
    if (is_item) continue;
    argument.dtype = to_abi(result.type.dtype);
    argument.ndim = shape->size();
    argument.shape = shape->begin();
  }
}

void AbiCall::scratch(OarlockDType type, int64_t count, const OarlockTensor** tensor) {
  if (count < 0) fail(call_.op.name, "the kernel asks for ", count, " elements of scratch");
  // A task on another thread does not know the caller's stream.
  std::optional<Loan> callers;
  if (!is_rule() && current_stream(call_.device) != stream) {
    callers.emplace(call_.device, stream, nullptr);
  }
  const Tensor memory(from_abi(call_.op.name, type), {count}, call_.device);
  const std::lock_guard lock(scratch_mutex_);
  auto& [kept, described] = scratch_.emplace_front(memory, OarlockTensor{});
  described = to_abi(kept);
  *tensor = &described;
}

void AbiCall::plan(int32_t place, int32_t kind, const OarlockPlanner* planner, const void** found) {
  const bool is_input = place >= 0 && place < num_inputs;
  const Input* input = is_input ? &call_.arguments.inputs[place] : nullptr;
  const auto plan_for = [&](const auto& whole) {
    return plans_on_host_ ? plan_from_host(whole, call_.device, kind, *planner, arguments_[place])
                          : plan_of(whole, call_.device, kind, *planner);
  };
  if (const auto* pattern = std::get_if<Pattern>(input)) {
    *found = plan_for(*pattern);
  } else if (const auto* weight = std::get_if<PackedWeight>(input)) {
    *found = plan_for(*weight);
  } else {
    fail(call_.op.name, "the kernel asks for a plan of what is no pattern or packed weight");
  }
}

void AbiCall::use(const char* opt_in) {
  if (!is_rule()) fail(call_.op.name, "the kernel names an opt-in, but only a rule may");
  call_.use(text_or_empty(opt_in));
}

OarlockArgument& AbiCall::output_at(int32_t place) {
  if (place < 0 || place >= num_outputs) fail(call_.op.name, "there is no output number ", place);
  return arguments_[num_inputs + place];
}

void AbiCall::make_output(int32_t place, OarlockDType type, int32_t rank, const int64_t* sizes) {
  const std::string& who = call_.op.name;
  OarlockArgument& argument = output_at(place);
  if (call_.op.outputs[place].like >= 0 || argument.kind != OARLOCK_ABSENT) {
    fail(who, argument.name, "'s shape is already settled");
  }
  if (rank < 0 || rank > kMaxRank) {
    fail(who, argument.name, " would have ", rank, " dimensions, above ", kMaxRank);
  }
  Result& result = call_.result(argument.name);
  const DType own = from_abi(who, type);
  const Dims shape(std::span(sizes, rank));
  const auto is_negative = [this](int64_t size) { return size < (is_rule() ? -1 : 0); };
  if (!fits(shape, result.type) || std::ranges::any_of(shape, is_negative)) {
    fail(who, argument.name, " would be ", shape, ", but must ",
         fits(shape, result.type) ? "have no negative size" : concat("be ", result.type.shape));
  }
  if (!is_rule() && own != result.type.dtype) {
    fail<TypeError>(who, argument.name, " would be ", own, ", but must be ", result.type.dtype);
  }
  result.type = {.dtype = own, .shape = shape, .is_open = std::ranges::count(shape, -1) > 0};
  argument.dtype = type;
  argument.ndim = rank;
  argument.shape = result.type.shape.begin();
  if (is_rule()) return;
  argument.kind = OARLOCK_TENSOR;
  add_parts(argument, result.array.emplace(Tensor(own, shape, call_.device)));
}

void AbiCall::make_sparse_output(int32_t place, OarlockDType index_type, int64_t entries) {
  const std::string& who = call_.op.name;
  OarlockArgument& argument = output_at(place);
  const DType index = from_abi(who, index_type);
  if (argument.kind < OARLOCK_CSR || argument.num_parts > 0 ||
      (index != kInt32 && index != kInt64)) {
    fail(who, argument.name, " must be sparse, be made once, and have int32 or int64 indices");
  }
  Result& result = call_.result(argument.name);
  const auto& [type, shape, storage, is_open] = result.type;
  const bool has_offsets = storage != Storage::kRowSparse;
  const int64_t lines = storage == Storage::kCsc ? shape[1] : shape.size() == 1 ? 1 : shape[0];
  const Tensor indices(index, {entries}, call_.device);
  const Tensor offsets = has_offsets ? Tensor(index, {lines + 1}, call_.device) : indices;
  const Tensor values(type, Dims{entries} + shape.slice(1, has_offsets ? 1 : shape.size()),
                      call_.device);
  add_parts(argument, result.array.emplace(storage, offsets, indices, values, shape));
}

}  // namespace oarlock::plugins
