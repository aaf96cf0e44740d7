#include "plugins/definitions.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "base/message.h"
#include "ops/kit/request.h"
#include "plugins/builtins.h"
#include "plugins/calls.h"
#include "plugins/driver.h"
#include "plugins/values.h"

namespace oarlock::plugins {
namespace {

/// With zeros for the fields that were added after the library was built. `first_size` is that of
/// the struct's first release.
template <class Struct>
Struct whole(std::string_view who, const Struct* given, size_t first_size = sizeof(Struct)) {
  if (given == nullptr || given->size < first_size) {
    fail(who, "a struct is null, or its field `size` is below ", first_size);
  }
  Struct own{};
  std::memcpy(&own, given, std::min<size_t>(given->size, sizeof(Struct)));
  return own;
}

Operand read_operand(const Contract& op, const OarlockOperand& given) {
  Operand operand{{text_or_empty(given.name)}};
  operand.model_name = text_or_empty(given.like);
  if (!operand.model_name.empty()) return operand;
  if (given.shape == nullptr) fail(op.name, operand.name, " has no shape");
  read_shape(given.shape, operand);
  if (given.dtype.bits != 0) operand.dtype = from_abi(op.name, given.dtype);
  return operand;
}

Kernel& add_to(std::vector<Backend>& backends, Device::Kind device, Kernel kernel) {
  auto backend = std::find_if(backends.begin(), backends.end(),
                              [device](const Backend& each) { return each.device == device; });
  if (backend == backends.end()) backend = backends.insert(backend, {"", device, {}});
  for (const Kernel& other : backend->kernels) {
    if (other.op == kernel.op && other.dtype == kernel.dtype) {
      fail(kernel.op, "there are two kernels for ", kernel.dtype, " on ", kind_name(device));
    }
  }
  return backend->kernels.emplace_back(std::move(kernel));
}

}  // namespace

Contract& Definitions::find(const char* name) {
  const std::optional<size_t> place = place_of(operators_, text_or_empty(name));
  if (!place) {
    fail(text_or_empty(name), "the operator must be defined before anything is added to it");
  }
  return operators_[*place];
}

void Definitions::add_operator(const char* name, const char* doc) {
  if (place_of(operators_, text_or_empty(name))) fail(name, "the operator is defined twice");
  declared_ = nullptr;
  operators_.push_back({text_or_empty(name), text_or_empty(doc)});
}

void Definitions::add_input(const char* op, const OarlockOperand* input) {
  Contract& own = find(op);
  declared_ = &own.inputs.emplace_back(read_operand(own, whole(op, input)));
  declared_->traits = input->flags & (trait::kOptional | trait::kList);
}

void Definitions::add_output(const char* op, const OarlockOperand* output) {
  Contract& own = find(op);
  declared_ = &own.outputs.emplace_back(read_operand(own, whole(op, output)));
}

void Definitions::add_attribute(const char* op, const OarlockAttribute* attribute) {
  std::vector<AttributeSlot>& attributes = find(op).attributes;
  declared_ = &attributes.emplace_back(from_abi(op, *attribute));
}

void Definitions::set_traits(const char* op, uint32_t traits) {
  if (declared_ == nullptr) fail(find(op).name, "traits must follow what they are for");
  declared_->traits |= traits;
}

void Definitions::describe_size(const char* op, const char* size, const char* meaning,
                                int64_t limit) {
  find(op).dimensions.push_back({text_or_empty(size), text_or_empty(meaning), limit});
}

void Definitions::add_choice(const char* op, const char* attribute, const char* value) {
  std::vector<AttributeSlot>& slots = find(op).attributes;
  const std::optional<size_t> place = place_of(slots, text_or_empty(attribute));
  if (!place || slots[*place].kind != AttributeSlot::Kind::kText) {
    fail(op, text_or_empty(attribute), " has choices, but is no earlier attribute of text");
  }
  slots[*place].choices.emplace_back(text_or_empty(value));
}

void Definitions::add_opt_in(const char* op, const char* opt_in, const char* meaning,
                             int32_t is_permission) {
  find(op).opt_ins.push_back({text_or_empty(opt_in), text_or_empty(meaning), is_permission != 0});
}

void Definitions::set_rule(const char* op, OarlockFunction rule, void* context) {
  Contract& own = find(op);
  if (rule == nullptr || own.rule) fail(op, "the rule is null, or is not the only one");
  own.rule = [=](Call& call) { AbiCall(call, AbiCall::For::kRule).run(rule, context); };
  own.rule_sets_sizes = true;
}

void Definitions::set_backward(const char* op, const char* backward) {
  find(op).backward.op = text_or_empty(backward);
}

void Definitions::set_forward_mode(const char* op, const char* forward_mode) {
  find(op).forward_mode.op = text_or_empty(forward_mode);
}

void Definitions::add_formula(const char* op, const char* derivative, const char* formula) {
  find(op).formulas.emplace_back(text_or_empty(derivative), text_or_empty(formula));
}

void Definitions::add_kernel(const char* op, const OarlockKernel* kernel) {
  using enum AbiCall::For;
  kernel_ = nullptr;
  const std::string name = text_or_empty(op);
  const OarlockKernel table = whole(name, kernel);
  if (table.run == nullptr) fail(name, "a kernel's function is null");
  const DType dtype = from_abi(name, table.dtype);
  const auto device = static_cast<Device::Kind>(table.device_type);
  const AbiCall::For whom = (table.flags & OARLOCK_KERNEL_STRIDED) != 0 ? kStridedKernel : kKernel;
  plans_on_host_ = std::make_shared<bool>(false);
  Kernel made{name, dtype, [whom, table, plans_on_host = plans_on_host_](Call& call) {
                AbiCall(call, whom, *plans_on_host).run(table.run, table.context);
              }};

  const std::optional<size_t> builtin = place_of(builtin_operators(), name);
  if (!builtin || place_of(operators_, name)) {
    std::vector<DType>& dtypes = find(op).dtypes;
    if (std::ranges::count(dtypes, dtype) == 0) dtypes.push_back(dtype);
    kernel_ = &add_to(own_backends_, device, std::move(made));
    return;
  }
  const std::vector<DType>& dtypes = builtin_operators()[*builtin].contract->dtypes;
  if (device == Device::Kind::kCpu) fail(name, "a built-in operator takes no kernels for the CPU");
  if (std::ranges::count(dtypes, dtype) == 0) {
    fail(name, "a kernel is for ", dtype, ", but must be for ", join(dtypes, " or "));
  }
  kernel_ = &add_to(builtin_backends_, device, std::move(made));
}

// A name that the operator lacks is let through, as the library may know a later one.
void Definitions::accept(const char* opt_in) {
  if (kernel_ == nullptr) fail("accept", "an opt-in must follow the kernel that accepts it");
  if (kernel_->accepts.emplace_back(text_or_empty(opt_in)) == "plans_on_host")
    *plans_on_host_ = true;
}

void Definitions::add_driver(const OarlockDriver* driver) {
  drivers_.push_back(
      make_driver(whole("add_driver", driver, offsetof(OarlockDriver, make_current))));
}

std::vector<Operator> Definitions::take_operators() {
  std::ranges::for_each(operators_, resolve);
  for (Contract& op : operators_) {
    resolve_derivatives(op, operators_);
  }
  std::vector<Operator> resolved;
  for (Contract& op : operators_) {
    Operator& added = resolved.emplace_back(Operator{op.name, nullptr});
    added.contract = std::make_shared<Contract>(std::move(op));
  }
  return resolved;
}

Registry Definitions::install() && {
  std::vector<Operator> operators = take_operators();
  for (std::unique_ptr<const Driver>& driver : drivers_) {
    oarlock::add_driver(std::move(driver));
  }
  for (Backend& backend : own_backends_) {
    backend.name = kind_name(backend.device);
  }
  for (Backend& backend : builtin_backends_) {
    backend.name = kind_name(backend.device);
    add_backend(std::move(backend));
  }
  return {std::move(operators), std::move(own_backends_)};
}

}  // namespace oarlock::plugins
