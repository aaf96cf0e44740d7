// Putting a built-in operator's arguments together by name.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/contract.h"
#include "oarlock/registry.h"

namespace oarlock {

/// The operators of registry(), without the choice of an instruction set that making one takes.
const std::vector<Operator>& builtin_operators();

class Request {
 public:
  explicit Request(std::string_view name)
      : op_(builtin_operators()[place_of(builtin_operators(), name).value()].contract.get()) {
    arguments.inputs.resize(op_->inputs.size());
    arguments.attributes.resize(op_->attributes.size());
  }

  Request& input(std::string_view name, Input value) {
    arguments.inputs[place_of(op_->inputs, name).value()] = std::move(value);
    return *this;
  }
  Request& attribute(std::string_view name, Attribute value) {
    arguments.attributes[place_of(op_->attributes, name).value()] = std::move(value);
    return *this;
  }

  template <class T>
  Request& input(std::string_view name, const std::optional<T>& value) {
    return value ? input(name, *value) : *this;
  }
  template <class T>
  Request& attribute(std::string_view name, const std::optional<T>& value) {
    return value ? attribute(name, *value) : *this;
  }

  /// These two use it up.
  [[nodiscard]] std::vector<Tensor> call() {
    return registry().call(op_->name, std::move(arguments));
  }
  std::vector<AnyArray> evaluate(const std::vector<AnyArray>& outputs = {}) {
    return registry().evaluate(op_->name, std::move(arguments), outputs);
  }

  Arguments arguments;

 private:
  const Contract* op_;
};

}  // namespace oarlock
