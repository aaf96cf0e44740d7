// The definition of the linear layer in each mode, and of its gradients.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/floats.h"
#include "core/numbers.h"
#include "core/weight/modes.h"
#include "core/weight/scales.h"
#include "ops/linear/definition.h"
#include "ops/linear/problem.h"

namespace oarlock::layer {
namespace {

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

void forward(const KernelCall& call) {
  const auto problem = Problem::of(call.arguments);
  const MutableRows y(call.outputs[0]);
  for_each_sum(problem, [&](int64_t m, int64_t n, double z) {
    write_float(y.at(m, n), y.dtype, activate(problem.settings.activation, z));
  });
}

void backward(const KernelCall& call) {
  const auto problem = Problem::of(call.arguments);
  const FloatWeight weight(call.arguments.inputs[kW]);
  const Rows w(weight.view());
  const Rows grad(std::get<TensorView>(call.arguments.inputs[kGrad]));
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
  for (int place = 0; const std::vector<double>* sums : {&dx, &dw, &dbias}) {
    const double factor = sums == &dbias ? 1 : problem.settings.alpha;
    const MutableRows output(call.outputs[place++]);
    for (int64_t flat = 0; flat < std::ssize(*sums); ++flat) {
      write_float(output.at(flat / output.width, flat % output.width), output.dtype,
                  factor * (*sums)[flat]);
    }
  }
}

}  // namespace

std::vector<Kernel> reference_kernels() {
  std::vector<Kernel> kernels;
  for (const DType dtype : forward_definition().dtypes) {
    kernels.push_back({kForward, dtype, forward});
    kernels.push_back({kBackward, dtype, backward});
  }
  return kernels;
}

}  // namespace oarlock::layer
