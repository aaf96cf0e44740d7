#include "ops/inverse/definition.h"

namespace oarlock::inversion {
namespace {

// A matrix of this order is 4 TiB, and its rows are still counted exactly by a float.
constexpr int64_t kMaxOrder = int64_t{1} << 20;

Operand matrices(const char* name) {
  return {.name = name, .dims = {"n", "n"}, .stacked = true};
}

}  // namespace

Operator forward_definition() {
  return {.name = kForward,
          .dtypes = {kFloat32, kFloat64, kComplex64, kComplex128},
          .dimensions = {{.name = "n", .meaning = "order", .limit = kMaxOrder}},
          .inputs = {matrices("a")},
          .attributes = {},
          .outputs = {matrices("y")},
          .backward = kBackward,
          .promotes_integers = true};
}

Operator verdicts_definition() {
  using enum Operand::Kind;
  Operator op = forward_definition();
  op.name = kWithVerdicts;
  op.outputs.push_back({.name = "info", .dims = {}, .kind = kCodes, .stacked = true});
  op.outputs.push_back({.name = "rcond", .dims = {}, .kind = kReals, .stacked = true});
  return op;
}

Operator backward_definition() {
  Operator op = forward_definition();
  op.name = kBackward;
  op.inputs = {matrices("y"), matrices("grad")};
  op.outputs = {matrices("da")};
  op.backward.clear();
  op.promotes_integers = false;
  return op;
}

}  // namespace oarlock::inversion
