// What a library defines, gathered into the Operators and Kernels that the built-ins use too.
#pragma once

#include <exception>
#include <memory>
#include <string_view>
#include <vector>

#include "core/drivers.h"
#include "oarlock/abi.h"
#include "oarlock/registry.h"

namespace oarlock::plugins {

/// Its methods are those of OarlockHost, except that they throw.
class Definitions {
 public:
  void add_operator(const char* name, const char* doc);
  void add_input(const char* op, const OarlockOperand* input);
  void add_output(const char* op, const OarlockOperand* output);
  void add_attribute(const char* op, const OarlockAttribute* attribute);
  void set_rule(const char* op, OarlockFunction rule, void* context);
  void set_backward(const char* op, const char* backward);
  void add_kernel(const char* op, const OarlockKernel* kernel);
  void add_driver(const OarlockDriver* driver);

  /// Checks them as a whole, and only then hands the drivers and the built-in operators' kernels
  /// to the process. Returns the rest.
  Registry install() &&;

 private:
  Operator& find(const char* name);

  std::vector<Operator> operators_;
  std::vector<Backend> own_backends_;
  std::vector<Backend> builtin_backends_;
  std::vector<std::unique_ptr<const Driver>> drivers_;
};

}  // namespace oarlock::plugins

struct OarlockLibrary {
  oarlock::plugins::Definitions definitions;
  std::exception_ptr mistake;
};
