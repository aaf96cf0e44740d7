// What a library or the built-in operators' sources define, gathered into contracts and kernels.
#pragma once

#include <exception>
#include <memory>
#include <string_view>
#include <vector>

#include "core/contract.h"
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
  void set_traits(const char* op, uint32_t traits);
  void describe_size(const char* op, const char* size, const char* meaning, int64_t limit);
  void add_choice(const char* op, const char* attribute, const char* value);
  void add_opt_in(const char* op, const char* opt_in, const char* meaning, int32_t is_permission);
  void accept(const char* opt_in);
  void set_forward_mode(const char* op, const char* forward_mode);
  void add_formula(const char* op, const char* derivative, const char* formula);

  Contract& find(const char* name);

  /// Checks the operators as a whole.
  std::vector<Operator> take_operators();

  /// Only after that, hands the drivers and the built-in operators' kernels to the process.
  /// Returns the rest.
  Registry install() &&;

 private:
  std::vector<Contract> operators_;
  /// What was added last.
  Declared* declared_ = nullptr;
  Kernel* kernel_ = nullptr;
  /// Which that kernel reads when it runs.
  std::shared_ptr<bool> plans_on_host_;
  std::vector<Backend> own_backends_;
  std::vector<Backend> builtin_backends_;
  std::vector<std::unique_ptr<const Driver>> drivers_;
};

}  // namespace oarlock::plugins

struct OarlockLibrary {
  oarlock::plugins::Definitions definitions;
  std::exception_ptr mistake;
};
