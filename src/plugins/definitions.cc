#include "plugins/definitions.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "backends/builtins.h"
#include "base/message.h"
#include "core/contract.h"
#include "plugins/calls.h"
#include "plugins/driver.h"
#include "plugins/validation.h"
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

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

void read_shape(std::string_view text, Operand& operand) {
  text = trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = trimmed(text.substr(1, text.size() - 2));
  operand.any_shape = text == "*";
  if (operand.any_shape || text.empty()) return;
  for (size_t first = 0; first <= text.size();) {
    const size_t end = std::min(text.find(',', first), text.size());
    const std::string_view dim = trimmed(text.substr(first, end - first));
    if (first == 0 && dim == "...") {
      operand.stacked = true;
    } else {
      operand.dims.emplace_back(dim);
    }
    first = end + 1;
  }
}

Operand read_operand(std::string_view op, const OarlockOperand& given) {
  Operand operand{.name = text_or_empty(given.name), .dims = {}, .like = text_or_empty(given.like)};
  if (!operand.like.empty()) return operand;
  if (given.shape == nullptr) fail(op, operand.name, " has no shape");
  read_shape(given.shape, operand);
  if (given.dtype.bits != 0) {
    operand.kind = Operand::Kind::kFixed;
    operand.dtype = from_abi(op, given.dtype);
  }
  return operand;
}

void add_to(std::vector<Backend>& backends, Device::Kind device, Kernel kernel) {
  auto backend = std::find_if(backends.begin(), backends.end(),
                              [device](const Backend& each) { return each.device == device; });
  if (backend == backends.end()) backend = backends.insert(backend, {"", device, {}});
  for (const Kernel& other : backend->kernels) {
    if (other.op == kernel.op && other.dtype == kernel.dtype) {
      fail(kernel.op, "there are two kernels for ", kernel.dtype, " on ", kind_name(device));
    }
  }
  backend->kernels.push_back(std::move(kernel));
}

}  // namespace

Operator& Definitions::find(const char* name) {
  const std::optional<size_t> place = place_of(operators_, text_or_empty(name));
  if (!place)
    fail(text_or_empty(name), "the operator must be defined before anything is added to it");
  return operators_[*place];
}

void Definitions::add_operator(const char* name, const char* doc) {
  if (place_of(operators_, text_or_empty(name))) fail(name, "the operator is defined twice");
  Operator& op = operators_.emplace_back();
  op.name = text_or_empty(name);
  op.doc = text_or_empty(doc);
}

void Definitions::add_input(const char* op, const OarlockOperand* input) {
  Operator& own = find(op);
  Operand operand = read_operand(op, whole(op, input));
  operand.optional = (input->flags & OARLOCK_OPERAND_OPTIONAL) != 0;
  operand.is_list = (input->flags & OARLOCK_OPERAND_LIST) != 0;
  if (!operand.like.empty()) {
    const Operand& model = own.inputs[model_of(own, operand)];
    operand.kind = model.kind;
    operand.dtype = model.dtype;
    operand.is_list = model.is_list;
    operand.any_shape = true;
  }
  own.inputs.push_back(std::move(operand));
}

void Definitions::add_output(const char* op, const OarlockOperand* output) {
  std::vector<Operand>& outputs = find(op).outputs;
  outputs.push_back(read_operand(op, whole(op, output)));
}

void Definitions::add_attribute(const char* op, const OarlockAttribute* attribute) {
  std::vector<AttributeSlot>& attributes = find(op).attributes;
  attributes.push_back(from_abi(op, *attribute));
}

void Definitions::set_rule(const char* op, OarlockFunction rule, void* context) {
  Operator& own = find(op);
  if (rule == nullptr || own.refine) fail(op, "the rule is null, or is not the only one");
  own.refine = [rule, context](const Operator& self, const Arguments& arguments, Device device,
                               CallTypes& types) {
    AbiCall(self, arguments, device, types).run(rule, context);
  };
}

void Definitions::set_backward(const char* op, const char* backward) {
  find(op).backward = text_or_empty(backward);
}

void Definitions::add_kernel(const char* op, const OarlockKernel* kernel) {
  const std::string name = text_or_empty(op);
  const OarlockKernel table = whole(name, kernel);
  if (table.run == nullptr) fail(name, "a kernel's function is null");
  const DType dtype = from_abi(name, table.dtype);
  const auto device = static_cast<Device::Kind>(table.device_type);
  Kernel made{name, dtype, [table, dtype](const KernelCall& call) {
                const bool takes_strides = (table.flags & OARLOCK_KERNEL_STRIDED) != 0;
                AbiCall(call, dtype, takes_strides).run(table.run, table.context);
              }};

  const std::vector<Operator>& builtins = registry().operators();
  const std::optional<size_t> builtin = place_of(builtins, name);
  if (!builtin || place_of(operators_, name)) {
    std::vector<DType>& dtypes = find(op).dtypes;
    if (std::count(dtypes.begin(), dtypes.end(), dtype) == 0) dtypes.push_back(dtype);
    return add_to(own_backends_, device, std::move(made));
  }
  const std::vector<DType>& dtypes = builtins[*builtin].dtypes;
  if (device == Device::Kind::kCpu) fail(name, "a built-in operator takes no kernels for the CPU");
  if (std::count(dtypes.begin(), dtypes.end(), dtype) == 0) {
    fail(name, "a kernel is for ", dtype, ", but must be for ", join(dtypes, " or "));
  }
  add_to(builtin_backends_, device, std::move(made));
}

void Definitions::add_driver(const OarlockDriver* driver) {
  drivers_.push_back(
      make_driver(whole("add_driver", driver, offsetof(OarlockDriver, make_current))));
}

Registry Definitions::install() && {
  for (Operator& op : operators_) {
    complete_and_validate(op);
  }
  for (const Operator& op : operators_) {
    validate_backward(op, operators_);
  }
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
  return {std::move(operators_), std::move(own_backends_)};
}

}  // namespace oarlock::plugins
