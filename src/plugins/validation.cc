#include "plugins/validation.h"

#include <set>
#include <string>

#include "base/message.h"
#include "core/contract.h"
#include "core/sizes.h"

namespace oarlock::plugins {
namespace {

void require_name(const Operator& op, const char* what, const std::string& name) {
  if (is_name(name)) return;
  fail(op.name, "the name of ", what, " is '", name,
       "', but must be an identifier that starts with a letter");
}

template <class Named>
void add_names(const Operator& op, const char* what, const std::vector<Named>& all,
               std::set<std::string>& taken) {
  for (const Named& each : all) {
    require_name(op, what, each.name);
    if (!taken.insert(each.name).second) fail(op.name, "the name ", each.name, " is used twice");
  }
}

bool is_integer_attribute(const Operator& op, std::string_view name) {
  const std::optional<size_t> place = place_of(op.attributes, name);
  return place && op.attributes[*place].kind == AttributeSlot::Kind::kInteger &&
         !op.attributes[*place].is_list;
}

bool declares(const Operator& op, const Operand& input, const std::string& dim) {
  return is_name(dim) ? !is_integer_attribute(op, dim) : input.is_list && is_own_to_item(dim);
}

bool stands_for_number(const Operator& op, std::string_view name) {
  if (!name.ends_with(')')) return place_of(op.dimensions, name) || is_integer_attribute(op, name);
  const std::string_view inner = name.substr(4, name.size() - 5);
  if (name.starts_with("sum")) return is_own_to_item(inner) && place_of(op.dimensions, inner);
  const std::optional<size_t> input = place_of(op.inputs, inner);
  return input && op.inputs[*input].is_list;
}

void validate_size(const Operator& op, const Operand& operand, const std::string& dim) {
  if (dim == "?") return;
  if (is_own_to_item(dim)) {
    fail(op.name, operand.name, "'s shape uses ", dim, ", but outside a list that must be sum(",
         dim, ")");
  }
  visit_size_names(op.name, dim, [&](std::string_view name) {
    if (stands_for_number(op, name)) return;
    fail(op.name, operand.name, "'s shape uses ", name,
         ", but that is neither an input's size nor an integer attribute");
  });
}

/// A backward operator's input is one of the forward call's tensors, or an output's gradient.
bool is_at_hand(const Operator& forward, std::string_view name) {
  return name == "grad" || place_of(forward.inputs, name) || place_of(forward.outputs, name) ||
         (name.starts_with("grad_") && place_of(forward.outputs, name.substr(5)));
}

}  // namespace

void complete_and_validate(Operator& op) {
  require_name(op, "the operator", op.name);
  std::set<std::string> arguments;
  std::set<std::string> results;
  add_names(op, "an input", op.inputs, arguments);
  add_names(op, "an attribute", op.attributes, arguments);
  add_names(op, "an output", op.outputs, results);
  if (op.outputs.empty()) fail(op.name, "the operator has no output");
  if (op.dtypes.empty()) fail(op.name, "the operator has no kernel");

  bool is_stacked = false;
  for (const Operand& input : op.inputs) {
    is_stacked |= input.stacked;
    for (const std::string& dim : input.dims) {
      const bool is_new = !place_of(op.dimensions, dim);
      if (!is_new && is_own_to_item(dim)) {
        fail(op.name, "the size ", dim, " is used twice; input_like makes two lists match");
      }
      if (is_new && declares(op, input, dim)) op.dimensions.push_back({dim, "size"});
    }
  }
  for (const Operand& input : op.inputs) {
    for (const std::string& dim : input.dims) {
      if (!declares(op, input, dim)) validate_size(op, input, dim);
    }
  }
  for (const Operand& output : op.outputs) {
    if (!output.like.empty()) model_of(op, output);
    if (output.stacked && !is_stacked) {
      fail(op.name, output.name, "'s shape starts with '...', but no input's does");
    }
    for (const std::string& dim : output.dims) {
      validate_size(op, output, dim);
    }
  }
}

void validate_backward(const Operator& op, const std::vector<Operator>& all) {
  if (op.backward.empty()) return;
  const std::optional<size_t> place = place_of(all, op.backward);
  if (!place) fail(op.name, "its backward operator, ", op.backward, ", is not defined");
  const Operator& backward = all[*place];
  for (const Operand& input : backward.inputs) {
    if (is_at_hand(op, input.name)) continue;
    fail(backward.name, "the input ", input.name, " must be named for an input or output of ",
         op.name, ", or be grad or grad_", op.outputs[0].name, " for an output's gradient");
  }
  for (const Operand& output : backward.outputs) {
    if (output.name[0] == 'd' && place_of(op.inputs, output.name.substr(1))) continue;
    fail(backward.name, "the output ", output.name, " must be named d and then an input of ",
         op.name);
  }
  for (const AttributeSlot& slot : backward.attributes) {
    const std::optional<size_t> own = place_of(op.attributes, slot.name);
    if (own && op.attributes[*own].kind == slot.kind &&
        op.attributes[*own].is_list == slot.is_list) {
      continue;
    }
    fail(backward.name, "the attribute ", slot.name, " must be one of ", op.name,
         "'s, and of the same type");
  }
}

}  // namespace oarlock::plugins
