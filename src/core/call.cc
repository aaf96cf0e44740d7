// Holding a call's arguments to the contract, and working out its results' types.
#include "core/call.h"

#include <algorithm>
#include <array>

#include "base/message.h"
#include "core/attributes.h"
#include "core/integers.h"
#include "core/sparse/checks.h"

namespace oarlock {
namespace {

std::string kind_of(const Input& input) {
  constexpr std::array kKinds{"missing", "an array", "a Pattern", "a PackedWeight", "a list"};
  const auto* array = std::get_if<AnyArray>(&input);
  if (array == nullptr || !(array->is_sparse() || array->is_number())) return kKinds[input.index()];
  return array->is_number() ? "a number"
                            : concat("a ", sparse::storage_name(array->storage()), " array");
}

/// Whether a list of this length has all that may not be left out, and no more than there are.
template <class Named>
bool is_enough(const std::vector<Named>& all, size_t count) {
  const auto is_optional = [](const Declared& each) { return each.is(trait::kOptional); };
  return count <= all.size() && std::ranges::all_of(std::span(all).subspan(count), is_optional);
}

}  // namespace

Call::Call(const Contract& contract, Arguments given, bool is_traced)
    : op(contract), arguments(std::move(given)), shapes(op, arguments), dtype(op.dtypes[0]) {
  complete_arguments();
  for (int place = 0; place < std::ssize(op.inputs); ++place) {
    check_kind(place, is_traced);
  }
  for_each_given(arguments.inputs, [this](Given each) {
    check_device(each);
    check_own_type(each);
  });
  for_each_given(arguments.inputs, [this](Given each) { check_derived_type(each); });
  for (size_t place = 0; place < op.attributes.size(); ++place) {
    settle_attribute(op, op.attributes[place], arguments.attributes[place], dtype);
  }
  shapes.bind();
  results.reserve(op.outputs.size());
  for (const Operand& output : op.outputs) {
    add_results(output);
  }
  if (op.rule) op.rule(*this);
  find_opt_ins();
}

void Call::complete_arguments() {
  const size_t inputs = arguments.inputs.size();
  const size_t attributes = arguments.attributes.size();
  if (!is_enough(op.inputs, inputs) || !is_enough(op.attributes, attributes)) {
    fail<TypeError>(op.name, "takes ", op.inputs.size(), " inputs and ", op.attributes.size(),
                    " attributes, but got ", inputs, " and ", attributes);
  }
  arguments.inputs.resize(op.inputs.size());
  arguments.attributes.resize(op.attributes.size());
  for (const std::string& name : arguments.unwanted) {
    if (!place_of(op.outputs, name))
      fail(op.name, name, " is unwanted, but is none of its outputs");
  }
}

void Call::check_kind(int place, bool is_traced) const {
  const Operand& operand = op.inputs[place];
  const Input& input = arguments.inputs[place];
  if (input.index() == 0 && operand.is(trait::kOptional)) return;
  const auto require = [&](bool holds, const char* wanted) {
    if (holds) return;
    fail<TypeError>(op.name, operand.name, " is ", kind_of(input), ", but must be ", wanted);
  };
  const auto* array = std::get_if<AnyArray>(&input);
  if (operand.is(trait::kList)) {
    require(std::holds_alternative<TensorList>(input), "a list of arrays");
    if (item_count(input) == 0 && !operand.is(trait::kOptional)) {
      fail(op.name, operand.name, " is empty, but must have at least one array");
    }
  } else if (operand.is(trait::kPattern)) {
    require(std::holds_alternative<Pattern>(input) || (is_traced && array != nullptr), "a Pattern");
  } else if (!operand.is(trait::kPackable) || !std::holds_alternative<PackedWeight>(input)) {
    require(array != nullptr && (!array->is_number() || operand.is(trait::kAnyType)),
            operand.is(trait::kPackable)  ? "an array or a PackedWeight"
            : operand.is(trait::kAnyType) ? "a number or an array"
                                          : "an array");
    require(!array->is_sparse() || operand.is(trait::kAnyStorage), "a dense one");
    if (operand.is(trait::kAnyStorage)) sparse::check_parts({op.name, operand.name}, *array);
  }
}

/// Its values, or null if it is a pattern or a packed weight.
const TensorView* Call::tensor(Given given) const {
  const Input& input = arguments.inputs[given.place];
  if (given.item >= 0) return &std::get<TensorList>(input).tensors[given.item];
  const auto* array = std::get_if<AnyArray>(&input);
  return array != nullptr && !shapes.is_unknown(given) ? &array->values() : nullptr;
}

void Call::check_device(Given given) {
  const TensorView* values = tensor(given);
  const auto* array = std::get_if<AnyArray>(&arguments.inputs[given.place]);
  if (values == nullptr || (array != nullptr && array->is_number())) return;
  if (!placed_) {
    placed_ = given;
    device = values->device();
  } else if (values->device() != device) {
    fail<DeviceError>(op.name, shapes.name(given), " is on ", values->device(), ", but ",
                      shapes.name(placed_), " is on ", device);
  }
}

DType Call::type_of(Given given) const {
  const TensorView* values = tensor(given);
  return values != nullptr ? values->dtype()
                           : std::get<PackedWeight>(arguments.inputs[given.place]).dtype();
}

DType Call::converted_type(const Operand& operand, DType given) const {
  if (!given.is_integer() || !device.is_cpu() || operand.is(trait::kAnyStorage)) return given;
  if (operand.is(trait::kIndices)) return given.bits < 32 || given == kInt32 ? kInt32 : kInt64;
  return operand.dtype == kInt32 || operand.dtype == kInt64 ? *operand.dtype : given;
}

void Call::check_own_type(Given given) {
  const Operand& operand = op.inputs[given.place];
  if (!operand.has_calls_type()) return;
  DType own = type_of(given);
  const bool promotes = operand.is(trait::kFromIntegers);
  if (promotes && (own.is_integer() || own == kBool)) own = kFloat64;
  if (std::ranges::count(op.dtypes, own) == 0) {
    fail<TypeError>(op.name, shapes.name(given), " is ", own, ", but must be ",
                    promotes ? concat(join(op.dtypes, ", "), " or integers") : one_of(op.dtypes));
  }
  if (!typed_) {
    typed_ = given;
    dtype = own;
  }
  require_calls_type(given, own);
}

void Call::require_calls_type(Given given, DType own) const {
  if (own == dtype) return;
  fail<TypeError>(op.name, shapes.name(given),
                  tensor(given) != nullptr ? " is " : " was packed from ", own, ", but ",
                  shapes.name(typed_), " is ", type_of(typed_), ", and they must be of one type");
}

void Call::check_derived_type(Given given) const {
  const Operand& operand = op.inputs[given.place];
  if (operand.has_calls_type() || operand.is(trait::kPattern | trait::kAnyType)) return;
  const DType own = converted_type(operand, type_of(given));
  const auto require = [&](bool holds, const auto& describe) {
    if (holds) return;
    fail<TypeError>(op.name, shapes.name(given), " is ", type_of(given), ", but must ", describe());
  };
  if (operand.is(trait::kMask)) return check_mask_type(op.name, operand.name, *tensor(given));
  if (operand.is(trait::kIndices)) {
    return require(own == kInt32 || own == kInt64, [] { return "be int32 or int64"; });
  }
  const bool may_be_float32 = operand.is(trait::kUnrounded) && dtype == kFloat64;
  const DType wanted = may_be_float32 ? kFloat32 : operand.type_in(dtype);
  if (wanted == dtype && !operand.dtype && typed_) return require_calls_type(given, own);
  const bool has_two = operand.is(trait::kUnrounded) && wanted != dtype;
  require(own == wanted || (has_two && own == dtype), [&] {
    return concat("be ", has_two ? concat(dtype, " or ") : "", wanted,
                  operand.dtype || !typed_
                      ? ""
                      : concat(", as ", shapes.name(typed_), " is ", type_of(typed_)));
  });
}

void Call::add_results(const Operand& output) {
  const bool is_wanted = std::ranges::count(arguments.unwanted, output.name) == 0;
  if (output.like < 0) {
    const Dims shape = shapes.full_shape(output);
    const bool is_open = output.any_shape || std::ranges::count(shape, -1) > 0;
    const int omitted = shapes.omitted(output);
    if (omitted > 0 && std::count(shape.begin(), shape.begin() + omitted, 1) < omitted) {
      fail(op.name, output.name, " is ", shape, ", but the inputs leave out ", omitted,
           " of its dimensions");
    }
    results.push_back(
        {&output,
         {},
         {output.type_in(dtype), omitted > 0 ? shape.slice(omitted, shape.size()) : shape,
          Storage::kDense, is_open},
         is_wanted});
    return;
  }
  const Operand& operand = op.inputs[output.like];
  const Input& input = arguments.inputs[output.like];
  for (int item = 0; item < item_count(input); ++item) {
    const Given model{output.like, operand.is(trait::kList) ? item : -1};
    const DType own = operand.has_calls_type() ? dtype : converted_type(operand, type_of(model));
    const Storage storage = model.item < 0 ? std::get<AnyArray>(input).storage() : Storage::kDense;
    results.push_back({&output, model, {own, shapes.shape(model), storage}, is_wanted});
  }
}

void Call::find_opt_ins() {
  using enum OptIn::Kind;
  for (const OptIn& each : op.opt_ins) {
    if (each.kind == kOfRule) continue;
    bool is_used = false;
    if (each.kind == kAttribute) {
      const Attribute& value = arguments.attributes[each.place];
      is_used = each.value ? value == Attribute(*each.value)
                           : value != op.attributes[each.place].fallback;
    } else {
      is_used = (item_count(arguments.inputs[each.place]) > 0) == (each.kind == kInput);
    }
    if (is_used) opt_ins.push_back(&each);
  }
}

bool Call::has(std::string_view name) const {
  if (const auto input = place_of(op.inputs, name)) return arguments.inputs[*input].index() != 0;
  if (const auto slot = place_of(op.attributes, name))
    return arguments.attributes[*slot].index() != 0;
  const Operand* output = &op.outputs[place(op.outputs, name)];
  return std::ranges::any_of(
      results, [=](const Result& each) { return each.operand == output && !each.is_skipped; });
}

Result& Call::result(std::string_view name) {
  const auto found =
      std::ranges::find(results, &op.outputs[place(op.outputs, name)], &Result::operand);
  if (found == results.end()) refuse_name(name);
  return *found;
}

void Call::set_attribute(std::string_view name, Attribute value) {
  arguments.attributes[place(op.attributes, name)] = std::move(value);
}

size_t Call::refuse_name(std::string_view name) const {
  fail<Error>(op.name, "its code asks for ", name, ", but the call has nothing of that name");
}

std::vector<TensorType> infer_outputs(const Operator& op, const Arguments& arguments) {
  std::vector<TensorType> types;
  for (const Call call(*op.contract, arguments); const Result& result : call.results) {
    if (result.is_wanted) types.push_back(result.type);
  }
  return types;
}

}  // namespace oarlock
