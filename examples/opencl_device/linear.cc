// A work item for each output. The integer modes follow docs/linear.md step for step, and so give
// the CPU's bits.
#include <algorithm>
#include <array>
#include <string>

#include "kernels.h"
#include "runtime.h"

namespace opencl {
namespace {

constexpr const char* kLinearSource = R"(
enum { NONE, RELU, GELU, GELU_TANH, SILU };

long rounded(double value, double top, long level, bool in_float) {
  // A quotient of floats is exact in double to well past float's last bit, on any device.
  return in_float ? rint((float)(value / top) * level) : rint(value / top * level);
}

/// Rounds each row of x, or each column of w.
kernel void quantize(long lines, long depth, long line_step, long step, long level, TENSOR(from),
                     TENSOR(values), TENSOR(scales)) {
  const long line = get_global_id(0);
  if (line >= lines) return;
  const long first = line * line_step;
  const bool in_float = from_type == FLOAT + 32 && level <= 32767;
  double top = 0;
  for (long k = 0; k < depth; ++k) {
    const double size = fabs(get_real(AT(from), first + k * step));
    top = !isfinite(size) ? NAN : size > top ? size : top;
  }
  if (level == 32767 && top > 0) {
    long squares = 0, most = 0;
    for (long k = 0; k < depth; ++k) {
      const long trial = rounded(get_real(AT(from), first + k * step), top, 2047, in_float);
      squares = (k % 256 == 0 ? 0 : squares) + trial * trial;
      most = max(most, squares);
    }
    level = fmin(46331.0 * 2047 / (sqrt((double)most) + 8), 32767.0);
  }
  // A subnormal scale has few bits, so it is rounded up first, and the values follow it.
  const double scale = top / level;
  if (scale < DBL_MIN) top = (scale * level < top ? scale + 0x1p-1074 : scale) * level;
  for (long k = 0; k < depth; ++k) {
    const double value = get_real(AT(from), first + k * step);
    set_whole(AT(values), first + k * step, top > 0 ? rounded(value, top, level, in_float) : 0);
  }
  set_real(AT(scales), line, top / level);
}

/// sum * ((alpha * x_scale) * w_scale) + bias, with no overflow or underflow on the way.
double rescaled(double sum, double alpha, double x_scale, double w_scale, double bias) {
  int a, x, w;
  const double part = sum * (frexp(alpha, &a) * frexp(x_scale, &x) * frexp(w_scale, &w));
  const double term = ldexp(part, a + x + w);
  return isfinite(term) ? term + bias : 2 * (ldexp(part, a + x + w - 1) + bias / 2);
}

double activate(long activation, double z) {
  switch (activation) {
    case RELU: return z < 0 ? 0 : z;
    case GELU: return z * (erfc(-z * M_SQRT1_2) / 2);
    case GELU_TANH: return z * (1 / (1 + exp(-2 * sqrt(M_2_PI) * (z + 0.044715 * z * z * z))));
    case SILU: return z * (1 / (1 + exp(-z)));
    default: return z;
  }
}

kernel void multiply(long count, long depth, long columns, double alpha, long activation, TENSOR(x),
                     TENSOR(x_scales), TENSOR(w), TENSOR(w_scales), TENSOR(bias), TENSOR(y)) {
  const long place = get_global_id(0);
  if (place >= count) return;
  const long row = place / columns, column = place % columns;
  double z = bias_type != 0 ? get_real(AT(bias), column) : 0;
  if (is_whole(x_type)) {
    // The exact sum is high * 2^40 + low.
    long high = 0, low = 0;
    for (long k = 0; k < depth; ++k) {
      low += get_whole(AT(x), row * depth + k) * get_whole(AT(w), k * columns + column);
      high += low >> 40;
      low &= (1L << 40) - 1;
    }
    z = rescaled(high * 0x1p40 + low, alpha, get_real(AT(x_scales), row),
                 get_real(AT(w_scales), column), z);
  } else {
    double sum = 0;
    for (long k = 0; k < depth; ++k) {
      sum += get_real(AT(x), row * depth + k) * get_real(AT(w), k * columns + column);
    }
    z += sum * alpha;
  }
  set_real(AT(y), place, activate(activation, y_type == FLOAT + 32 ? (float)z : z));
}
)";

/// It stands for values * scales, or for values alone in the float mode.
struct Scaled {
  Elements values;
  Elements scales{};
};

std::string text_or(const Call& call, const char* name, const char* fallback) {
  return call.has(name) ? call.attribute<std::string>(name) : fallback;
}

/// The largest integer of the mode, or 0 for floats.
int64_t level_of(const std::string& compute) {
  if (compute == "float") return 0;
  if (compute == "int8") return 127;
  if (compute == "int16") return 32767;
  if (compute == "int32" || compute == "int32_ll") return (1 << 30) - 1;
  fail<DeviceError>("compute is ", compute, ", which the OpenCL kernel lacks");
}

int64_t number_of(const std::string& activation) {
  constexpr std::array kNames{"none", "relu", "gelu", "gelu_tanh", "silu"};
  const auto found = std::find(kNames.begin(), kNames.end(), activation);
  if (found != kNames.end()) return found - kNames.begin();
  fail<DeviceError>("activation is ", activation, ", which the OpenCL kernel lacks");
}

}  // namespace

void linear(const Call& call) {
  const AnyView x = call.input("x");
  const AnyView y = call.output("y");
  if (y.size() == 0) return;
  const int64_t depth = x.shape(-1);
  const int64_t columns = y.shape(-1);
  const int64_t level = level_of(text_or(call, "compute", "float"));
  const Program program(kLinearSource, call);
  const auto quantized = [&](const AnyView& from, int64_t lines, int64_t line_step, int64_t step) {
    if (level == 0) return Scaled{from};
    const Scaled made{call.scratch<int32_t>(from.size()), call.scratch<double>(lines)};
    program.launch("quantize", lines, depth, line_step, step, level, from, made.values,
                   made.scales);
    return made;
  };

  const OarlockArgument& w = call.raw_input("w");
  const Scaled rows = quantized(x, y.size() / columns, depth, 1);
  const Scaled weight = w.kind == OARLOCK_PACKED_WEIGHT
                            ? Scaled{AnyView(w.parts[0]), AnyView(w.parts[1])}
                            : quantized(call.input("w"), columns, 1, columns);
  program.launch("multiply", y.size(), depth, columns,
                 call.has("alpha") ? call.attribute<double>("alpha") : 1.0,
                 number_of(text_or(call, "activation", "none")), rows.values, rows.scales,
                 weight.values, weight.scales, call.has("bias") ? call.input("bias") : Elements(),
                 y);
}

}  // namespace opencl
