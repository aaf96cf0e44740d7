// The typed C++ interface, over the registry.
#include "oarlock/elementwise.h"

#include "oarlock/registry.h"

namespace oarlock {
namespace {

AnyArray run_elementwise(const char* name, const AnyArray& a, const AnyArray& b,
                         std::span<const AnyArray> out = {}) {
  return registry().evaluate(name, {{AnyArrayInput{a}, AnyArrayInput{b}}, {}}, out)[0];
}

ElementwiseGradients run_elementwise_backward(const char* name, const AnyArray& grad,
                                              const AnyArray& a, const AnyArray& b) {
  const std::vector<AnyArray> gradients =
      registry().evaluate(name, {{AnyArrayInput{a}, AnyArrayInput{b}, AnyArrayInput{grad}}, {}});
  return {gradients[0], gradients[1]};
}

}  // namespace

AnyArray add(const AnyArray& a, const AnyArray& b) {
  return run_elementwise("add", a, b);
}

AnyArray subtract(const AnyArray& a, const AnyArray& b) {
  return run_elementwise("subtract", a, b);
}

AnyArray multiply(const AnyArray& a, const AnyArray& b) {
  return run_elementwise("multiply", a, b);
}

AnyArray divide(const AnyArray& a, const AnyArray& b) {
  return run_elementwise("divide", a, b);
}

void add_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  run_elementwise("add", a, b, {&out, 1});
}

void subtract_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  run_elementwise("subtract", a, b, {&out, 1});
}

void multiply_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  run_elementwise("multiply", a, b, {&out, 1});
}

void divide_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  run_elementwise("divide", a, b, {&out, 1});
}

ElementwiseGradients add_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return run_elementwise_backward("add_backward", grad, a, b);
}

ElementwiseGradients subtract_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return run_elementwise_backward("subtract_backward", grad, a, b);
}

ElementwiseGradients multiply_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return run_elementwise_backward("multiply_backward", grad, a, b);
}

ElementwiseGradients divide_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return run_elementwise_backward("divide_backward", grad, a, b);
}

}  // namespace oarlock
