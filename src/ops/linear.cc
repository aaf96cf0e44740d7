// The linear layer in each mode, and its gradients.
#include "oarlock/linear.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/floats.h"
#include "core/numbers.h"
#include "core/weight/scales.h"
#include "ops/kit/builtins.h"
#include "ops/kit/case.h"
#include "ops/linear/problem.h"

namespace oarlock {
namespace layer {
namespace {

/// A packed weight brings its mode.
void rule(Call& call) {
  const auto* packed = call.find<PackedWeight>("w");
  if (packed == nullptr) return;
  const std::string mode = to_string(packed->compute());
  if (const std::string given = call.attribute<std::string>("compute").value_or(mode);
      given != mode) {
    fail(call.op.name, "compute is '", given, "', but w was packed for '", mode, "'");
  }
  call.set_attribute("compute", mode);
}

double flops(const Call& call) {
  const auto is_product = [](const Result& each) {
    return each.is_wanted && each.operand->name != "dbias";
  };
  return 2 * static_cast<double>(std::ranges::count_if(call.results, is_product)) *
         static_cast<double>(call.input("x").size()) * static_cast<double>(call.size("N"));
}

// The reference.

/// A row of x, or a column of w. It stands for values[k] * scale.
struct Scaled {
  std::vector<double> values;
  double scale = 1;
};

/// Rounds in the arithmetic of Real, with ties to even.
template <class Real>
Scaled quantize(std::vector<double> values, Compute compute) {
  Real top = 0;
  bool finite = true;
  for (const double value : values) {
    top = std::max(top, static_cast<Real>(std::abs(value)));
    finite = finite && std::isfinite(value);
  }
  if (top == 0 || !finite) {
    return {std::vector<double>(values.size()),
            finite ? 0 : std::numeric_limits<double>::quiet_NaN()};
  }
  const auto round_to = [&top](double value, int32_t level) {
    return static_cast<int32_t>(
        std::nearbyint(static_cast<Real>(value) / top * static_cast<Real>(level)));
  };

  int32_t level = largest_value(compute);
  if (compute == Compute::kInt16) {
    int32_t squares = 0;
    int32_t most = 0;
    for (size_t k = 0; k < values.size(); ++k) {
      const int32_t trial = round_to(values[k], kInt16TrialLevel);
      squares = (k % kInt16Block == 0 ? 0 : squares) + trial * trial;
      most = std::max(most, squares);
    }
    level = int16_level(most);
  }
  top = static_cast<Real>(top_for_level(top, level));
  for (double& value : values) {
    value = round_to(value, level);
  }
  return {std::move(values), static_cast<double>(top) / level};
}

double read(const Rows& matrix, int64_t row, int64_t column) {
  return read_float(matrix.at(row, column), matrix.dtype);
}

Scaled read_operand(const Rows& matrix, int64_t row, Compute compute) {
  std::vector<double> values(matrix.width);
  for (int64_t k = 0; k < matrix.width; ++k) {
    values[k] = read(matrix, row, k);
  }
  if (compute == Compute::kFloat) return {std::move(values)};
  return is_32_bit(compute) || matrix.dtype == kFloat64
             ? quantize<double>(std::move(values), compute)
             : quantize<float>(std::move(values), compute);
}

std::vector<Scaled> read_columns(const Problem& problem) {
  const Compute compute = problem.settings.compute;
  std::vector<Scaled> columns(problem.columns());
  if (problem.w) {
    for (int64_t n = 0; n < problem.columns(); ++n) {
      columns[n] = read_operand(problem.w->transposed(), n, compute);
    }
    return columns;
  }
  Tensor values = problem.packed->values();
  if (compute != Compute::kFloat) values = converted(values, kFloat64);
  const Tensor scales = problem.packed->scales();
  for (int64_t n = 0; n < problem.columns(); ++n) {
    columns[n] = read_operand(Rows(values).transposed(), n, Compute::kFloat);
    columns[n].scale = scales.data<double>()[n];
  }
  return columns;
}

/// The exact sum, rounded once.
double exact_dot(const std::vector<double>& a, const std::vector<double>& b) {
  // The sum is high * 2^40 + low, and neither part outgrows a double.
  int64_t high = 0;
  int64_t low = 0;
  for (size_t k = 0; k < a.size(); ++k) {
    low += static_cast<int64_t>(a[k]) * static_cast<int64_t>(b[k]);
    high += low >> 40;
    low &= (int64_t{1} << 40) - 1;
  }
  return static_cast<double>(high) * 0x1p40 + static_cast<double>(low);
}

double dot(const std::vector<double>& a, const std::vector<double>& b, Compute compute) {
  if (compute != Compute::kFloat && compute != Compute::kInt32) return exact_dot(a, b);
  double sum = 0;
  for (size_t k = 0; k < a.size(); ++k) {
    sum += a[k] * b[k];
  }
  return sum;
}

/// Calls visit(m, n, z) with each output as it is before the activation.
template <class Visit>
void for_each_sum(const Problem& problem, Visit visit) {
  const auto& [activation, compute, alpha] = problem.settings;
  const std::vector<Scaled> columns = read_columns(problem);
  for (int64_t m = 0; m < problem.x.count && !columns.empty(); ++m) {
    const Scaled row = read_operand(problem.x, m, compute);
    for (int64_t n = 0; n < problem.columns(); ++n) {
      const double bias = problem.bias ? read(*problem.bias, 0, n) : 0;
      const double sum = dot(row.values, columns[n].values, compute);
      const double z = compute == Compute::kFloat
                           ? sum * alpha + bias
                           : rescaled(sum, alpha, row.scale, columns[n].scale, bias);
      visit(m, n, problem.x.dtype == kFloat64 ? z : static_cast<float>(z));
    }
  }
}

/// Each smooth activation is z times a gate that rises from 0 to 1.
struct Gate {
  double value;
  double slope;
};

Gate gate(Activation activation, double z) {
  const auto logistic = [](double u, double du) {
    const double value = 1 / (1 + std::exp(-u));
    const double spread = value / (1 + std::exp(u));
    return Gate{value, spread == 0 ? 0 : spread * du};
  };
  const double root = std::sqrt(2 / std::numbers::pi);
  if (activation == Activation::kSilu) return logistic(z, 1);
  if (activation == Activation::kGeluTanh) {
    return logistic(2 * root * (z + 0.044715 * z * z * z), 2 * root * (1 + 3 * 0.044715 * z * z));
  }
  return {std::erfc(-z / std::numbers::sqrt2) / 2, std::exp(-z * z / 2) * root / 2};
}

double activate(Activation activation, double z) {
  if (activation == Activation::kNone) return z;
  if (activation == Activation::kRelu) return z < 0 ? 0 : z;
  return z * gate(activation, z).value;
}

double through(Activation activation, double z, double grad) {
  if (activation == Activation::kNone) return grad;
  if (activation == Activation::kRelu) return z <= 0 ? 0 : grad;
  const auto [value, slope] = gate(activation, z);
  return grad * (value + z * slope);
}

void forward(Call& call) {
  const auto problem = Problem::of(call);
  const MutableRows y(call.output("y"));
  for_each_sum(problem, [&](int64_t m, int64_t n, double z) {
    write_float(y.at(m, n), y.dtype, activate(problem.settings.activation, z));
  });
}

void backward(Call& call) {
  const auto problem = Problem::of(call);
  const Elements weight = float_weight(call);
  const Rows w(weight);
  const Rows grad(call.input("grad"));
  std::vector<double> dx(problem.x.count * w.count);
  std::vector<double> dw(w.count * w.width);
  std::vector<double> dbias(w.width);
  for_each_sum(problem, [&](int64_t m, int64_t n, double z) {
    const double dz = through(problem.settings.activation, z, read(grad, m, n));
    dbias[n] += dz;
    for (int64_t k = 0; k < w.count; ++k) {
      dx[m * w.count + k] += dz * read(w, k, n);
      dw[k * w.width + n] += dz * read(problem.x, m, k);
    }
  });
  const auto write = [&](const char* name, const std::vector<double>& sums, double factor) {
    const MutableRows to(call.output(name));
    for (int64_t flat = 0; flat < std::ssize(sums); ++flat) {
      write_float(to.at(flat / to.width, flat % to.width), to.dtype, factor * sums[flat]);
    }
  };
  write("dx", dx, problem.settings.alpha);
  write("dw", dw, problem.settings.alpha);
  write("dbias", dbias, 1);
}

// The cases are small enough to run under an emulator.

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

Case layer_case(std::string_view op, const LayerSetup& setup, DType dtype) {
  const bool is_backward = op == "linear_backward";
  const int64_t depth = setup.depth;
  const int64_t columns = setup.columns;
  const std::string activation = kActivations.spell(setup.activation);
  Case made{
      concat(setup.compute, ", x ", setup.rows + Dims{depth}, setup.packed ? ", packed w " : ", w ",
             Dims{depth, columns}, ", ", activation, ", layout ", static_cast<int>(setup.layout),
             ", fill ", static_cast<int>(setup.fill)),
      Request(op)};
  made.exact = !is_backward && setup.compute != Compute::kFloat &&
               setup.compute != Compute::kInt32 &&
               (setup.activation == Activation::kNone || setup.activation == Activation::kRelu);

  Random random(depth + columns);
  const auto any = [&](int64_t) { return random.value(); };
  const TensorView x = made.fill(dtype, setup.rows + Dims{depth}, setup.layout, [&](int64_t flat) {
    return operand_value(setup, dtype, flat / depth, flat % depth, random);
  });
  const TensorView w = made.fill(dtype, {depth, columns}, setup.layout, [&](int64_t flat) {
    return operand_value(setup, dtype, flat % columns, flat / columns, random);
  });
  const TensorView bias = made.fill(dtype, {columns}, setup.layout, any);
  made.request.input("x", x)
      .input("w", setup.packed ? Input(pack_weight(w, setup.compute)) : w)
      .input("bias", setup.has_bias ? bias : Input())
      .attribute("activation", activation)
      .attribute("compute", to_string(setup.compute))
      .attribute("alpha", 0.7);
  if (is_backward) {
    made.request.input("grad", made.fill(dtype, setup.rows + Dims{columns}, setup.layout, any));
  }
  return made;
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  using enum Compute;
  std::vector<LayerSetup> table;
  for (const Compute compute : {kFloat, kInt8, kInt16, kInt32, kInt32Ll}) {
    // The gradients are taken in float, so one integer mode stands for all.
    if (op == "linear" || compute <= kInt8) add_layer_cases(compute, table);
  }
  for (size_t place = 0; const LayerSetup& setup : table) {
    // Once 16-bit floats are widened, the integer modes run float32's code.
    if (is_half(dtype) && setup.compute != kFloat && place++ % 5 != 0) continue;
    visit(layer_case(op, setup, dtype));
  }
}

Request request(const char* op, const TensorView& x, const Weight& w,
                const LinearOptions& options) {
  Request own(op);
  own.input("x", x)
      .input("w", std::visit([](const auto& weight) { return Input(weight); }, w))
      .input("bias", options.bias)
      .attribute("activation", kActivations.spell(options.activation))
      .attribute("compute", options.compute ? to_string(*options.compute) : Attribute())
      .attribute("alpha", options.alpha);
  return own;
}

}  // namespace
}  // namespace layer

void define_linear(Builtins& ops) {
  using namespace layer;
  const std::vector dtypes{kFloat32, kFloat64, kFloat16, kBFloat16};
  const auto define = [&](const char* name, void (*reference)(Call&)) {
    ops.implement(name, {dtypes, rule, reference, cases, flops});
    return ops.define(name)
        .input("x", "..., K")
        .input("w", "K, N", trait::kPackable)
        .input("bias", "N", trait::kOptional)
        .size("K", "number of input features", kMaxFeatures)
        .size("N", "number of output features", kMaxFeatures)
        .option<std::string>("activation")
        .choices("activation", {kActivations.names.begin(), kActivations.names.end()})
        .option<std::string>("compute")
        .choices("compute", {kComputes.names.begin(), kComputes.names.end()})
        .option<double>("alpha", trait::kFinite);
  };
  define("linear", forward).output("y", "..., N").backward("linear_backward");
  define("linear_backward", backward)
      .input("grad", "..., N")
      .output("dx", "..., K")
      .output("dw", "K, N")
      .output("dbias", "N");
}

Tensor linear(const TensorView& x, const Weight& w, const LinearOptions& options) {
  return layer::request("linear", x, w, options).call()[0];
}

void linear_into(const MutableTensorView& y, const TensorView& x, const Weight& w,
                 const LinearOptions& options) {
  layer::request("linear", x, w, options).evaluate({y});
}

LinearGradients<Tensor> linear_backward(const TensorView& grad, const TensorView& x,
                                        const Weight& w, const LinearOptions& options) {
  const std::vector<Tensor> results =
      layer::request("linear_backward", x, w, options).input("grad", grad).call();
  return {results[0], results[1], results[2]};
}

void linear_backward_into(const LinearGradients<MutableTensorView>& gradients,
                          const TensorView& grad, const TensorView& x, const Weight& w,
                          const LinearOptions& options) {
  layer::request("linear_backward", x, w, options)
      .input("grad", grad)
      .evaluate({gradients.dx, gradients.dw, gradients.dbias});
}

}  // namespace oarlock
