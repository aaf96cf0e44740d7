// The table of cases for the linear layer. They are small enough to run under an emulator.
#include <array>
#include <cmath>
#include <limits>

#include "check/case.h"
#include "core/floats.h"
#include "core/layout.h"
#include "core/weight/modes.h"
#include "ops/linear/definition.h"

namespace oarlock::check {
namespace {

enum class Fill {
  kRandom,
  kExtreme,  ///< every operand at the largest magnitude, with signs that make each sum its largest
  kSpoiled,  ///< a row and a column of zeros, one of each with a NaN, and one with an infinity
  kUneven,   ///< rows of very different sizes
  kFar,      ///< rows from the subnormals up, whose scales' products leave the range of a double
};

struct LayerSetup {
  Dims rows;
  int64_t depth = 0;
  int64_t columns = 0;
  Compute compute = Compute::kFloat;
  Activation activation = Activation::kNone;
  Layout layout = Layout::kRowMajor;
  Fill fill = Fill::kRandom;
  bool packed = false;
  bool has_bias = true;
};

void add_layer_cases(Compute compute, std::vector<LayerSetup>& table) {
  const auto add = [&](LayerSetup setup) {
    setup.compute = compute;
    table.push_back(setup);
  };
  // Every height of a tile, with a wide strip and a narrow one; then each side of each boundary.
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
    add({.rows = {rows}, .depth = 8 + rows, .columns = 78 + rows, .packed = rows % 2 == 0});
    add({.rows = {rows}, .depth = 7, .columns = 81, .packed = rows % 2 != 0, .has_bias = false});
  }
  for (const int64_t columns : {0, 1, 7, 8, 9, 15, 16, 17, 63, 64, 65, 257, 300}) {
    add({.rows = {3}, .depth = 5, .columns = columns, .packed = columns % 2 == 0});
  }
  for (const int64_t depth : {0, 1, 2, 3, 4, 255, 256, 257, 513, 1023, 1024, 1025}) {
    add({.rows = {2}, .depth = depth, .columns = 17, .packed = depth % 2 == 0});
  }
  for (const Dims& rows : {Dims{}, Dims{0}, Dims{2, 0}, Dims{2, 1, 3}, Dims{97}, Dims{301}}) {
    add({.rows = rows, .depth = 6, .columns = 18});
  }
  if (compute == Compute::kInt8) {
    // A matrix unit's tiles, whole and cut short each way.
    add({.rows = {16}, .depth = 64, .columns = 32, .packed = true});
    add({.rows = {8}, .depth = 49, .columns = 7, .fill = Fill::kSpoiled});
    add({.rows = {33}, .depth = 130, .columns = 35, .activation = Activation::kGelu});
    add({.rows = {17}, .depth = 1029, .columns = 18, .fill = Fill::kExtreme});
  }
  add({.rows = {90}, .depth = 1100, .columns = 2, .packed = true});
  for (const Layout layout : {Layout::kPadded, Layout::kInterleaved, Layout::kTransposed,
                              Layout::kReversed, Layout::kRepeated}) {
    add({.rows = {2, 3}, .depth = 19, .columns = 35, .layout = layout});
    add({.rows = {18}, .depth = 19, .columns = 17, .layout = layout, .packed = true});
  }
  for (const int64_t rows : {1, 3, 9, 17}) {
    add({.rows = {rows}, .depth = 270, .columns = 33, .layout = Layout::kTransposed});
  }
  add({.rows = {2}, .depth = 2100, .columns = 3, .fill = Fill::kExtreme});
  add({.rows = {2}, .depth = 2, .columns = 3, .fill = Fill::kExtreme});
  add({.rows = {7}, .depth = 20, .columns = 20, .fill = Fill::kUneven, .has_bias = false});
  if (compute != Compute::kFloat) {
    add({.rows = {6}, .depth = 3, .columns = 19, .fill = Fill::kFar, .has_bias = false});
    add({.rows = {9}, .depth = 50, .columns = 7, .fill = Fill::kFar, .packed = true});
  }
  for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kGelu,
                                      Activation::kGeluTanh, Activation::kSilu}) {
    add({.rows = {7}, .depth = 9, .columns = 37, .activation = activation, .packed = true});
    add({.rows = {5}, .depth = 9, .columns = 18, .activation = activation, .fill = Fill::kSpoiled});
  }
}

/// Element (row, k) of x, or of w's transpose.
double operand_value(const LayerSetup& setup, DType dtype, int64_t row, int64_t k, Random& random) {
  if (setup.fill == Fill::kFar && !is_half(dtype)) {
    constexpr std::array kOfFloats{-145, -120, -66, 0, 64, 100};
    constexpr std::array kOfDoubles{-1068, -1010, -510, 0, 520, 1000};
    return std::ldexp(random.value(), (dtype == kFloat32 ? kOfFloats : kOfDoubles)[row % 6]);
  }
  if (setup.fill == Fill::kExtreme) return (row + k) % 2 == 0 ? 1 : -1;
  if (setup.fill == Fill::kUneven) return random.value() * std::exp2(-15 * row % 60);
  if (setup.fill == Fill::kSpoiled && row == 1) return 0;
  if (setup.fill == Fill::kSpoiled && row == 2 && k == 3) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  if (setup.fill == Fill::kSpoiled && row == 3 && k == 5) {
    return std::numeric_limits<double>::infinity();
  }
  return random.value();
}

template <class Value>
TensorView add_tensor(Case& made, const LayerSetup& setup, DType dtype, const Dims& shape,
                      Value value) {
  const GuardedTensor tensor(dtype, shape, setup.layout);
  for (int64_t flat = 0, size = tensor.view.size(); flat < size; ++flat) {
    set(tensor.view, flat, value(flat));
  }
  made.memory.push_back(tensor.memory);
  made.arguments.inputs.emplace_back(tensor.view);
  return tensor.view;
}

Case layer_case(const LayerSetup& setup, DType dtype, bool backward) {
  const int64_t depth = setup.depth;
  const int64_t columns = setup.columns;
  const std::string activation = layer::kActivations.spell(setup.activation);
  Case made{.name = concat(setup.compute, ", x ", setup.rows + Dims{depth},
                           setup.packed ? ", packed w " : ", w ", Dims{depth, columns}, ", ",
                           activation, ", layout ", static_cast<int>(setup.layout), ", fill ",
                           static_cast<int>(setup.fill)),
            .arguments = {.inputs = {}, .attributes = {activation, to_string(setup.compute), 0.7}},
            .memory = {}};
  made.exact = !backward && setup.compute != Compute::kFloat && setup.compute != Compute::kInt32 &&
               (setup.activation == Activation::kNone || setup.activation == Activation::kRelu);

  Random random(depth + columns);
  const auto any = [&](int64_t) { return random.value(); };
  add_tensor(made, setup, dtype, setup.rows + Dims{depth}, [&](int64_t flat) {
    return operand_value(setup, dtype, flat / depth, flat % depth, random);
  });
  const TensorView w = add_tensor(made, setup, dtype, {depth, columns}, [&](int64_t flat) {
    return operand_value(setup, dtype, flat % columns, flat / columns, random);
  });
  if (setup.packed) made.arguments.inputs[layer::kW] = pack_weight(w, setup.compute);
  add_tensor(made, setup, dtype, {columns}, any);
  if (!setup.has_bias) made.arguments.inputs[layer::kBias] = Input();
  if (backward) add_tensor(made, setup, dtype, setup.rows + Dims{columns}, any);
  return made;
}

void visit_layer_cases(std::initializer_list<Compute> modes, DType dtype, bool backward,
                       const std::function<void(const Case&)>& visit) {
  std::vector<LayerSetup> table;
  for (const Compute compute : modes) {
    add_layer_cases(compute, table);
  }
  for (size_t place = 0; const LayerSetup& setup : table) {
    // Once 16-bit floats are widened, the integer modes run float32's code.
    if (is_half(dtype) && setup.compute != Compute::kFloat && place++ % 5 != 0) continue;
    visit(layer_case(setup, dtype, backward));
  }
}

}  // namespace

void linear_cases(DType dtype, const std::function<void(const Case&)>& visit) {
  using enum Compute;
  visit_layer_cases({kFloat, kInt8, kInt16, kInt32, kInt32Ll}, dtype, false, visit);
}

void linear_backward_cases(DType dtype, const std::function<void(const Case&)>& visit) {
  // The gradients are taken in float, so one integer mode stands for all.
  visit_layer_cases({Compute::kFloat, Compute::kInt8}, dtype, true, visit);
}

}  // namespace oarlock::check
