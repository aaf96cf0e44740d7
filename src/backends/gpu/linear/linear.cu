// The linear layer and its gradients, as products. It is one unit, since each costs seconds to
// compile before its first kernel.
#include <algorithm>
#include <string>

#include "backends/gpu/linear/blocks.h"
#include "backends/gpu/linear/gradients.h"
#include "backends/gpu/linear/product.h"
#include "core/weight/modes.h"
#include "oarlock/extension.h"
#include "ops/linear/activations.h"

namespace oarlock::gpu {
namespace linear {
namespace {

/// The host has checked the name. The enumeration's first is the default.
template <class Enum, size_t kCount>
Enum choice_of(const Call& call, const Choices<Enum, kCount>& choices) {
  if (!call.has(choices.argument)) return {};
  const auto& names = choices.names;
  const auto name = call.attribute<std::string>(choices.argument);
  return static_cast<Enum>(std::find(names.begin(), names.end(), name) - names.begin());
}

enum KeptKind : int32_t { kGiven, kDerived };

struct Weight {
  Matrix values;
  const double* scales = nullptr;
};

/// Of a packed weight's part, while something is being kept for it.
void* upload(const Call& lasting, const AnyView& part) {
  void* copy = lasting.room(part.dtype(), part.size());
  lasting.upload(copy, part.handle(), part.size() * part.dtype().bytes());
  return copy;
}

Weight weight_of(const Call& call) {
  const OarlockArgument& w = call.raw_input("w");
  if (w.kind != OARLOCK_PACKED_WEIGHT) return {matrix_of(call, call.input("w"))};
  return call.kept("w", kGiven, [&](const Call& lasting) {
    const AnyView values(w.parts[0]);
    Weight own{matrix_of(lasting, values)};
    own.values.data = upload(lasting, values);
    own.scales = static_cast<const double*>(upload(lasting, AnyView(w.parts[1])));
    return own;
  });
}

class Layer {
 public:
  Layer(const Call& call, const Weight& weight)
      : call_(call),
        compute_(choice_of(call, kComputes)),
        activation_(choice_of(call, kActivations)),
        alpha_(call.attribute_or("alpha", 1.0)),
        x_(matrix_of(call, call.input("x"))),
        w_(weight.values),
        packed_scales_(weight.scales),
        is_packed_(call.raw_input("w").kind == OARLOCK_PACKED_WEIGHT) {}

  void forward() const { apply(output("y"), activation_); }

  /// dx = alpha * dz @ wᵀ, dw = alpha * xᵀ @ dz, and dbias = ones @ dz.
  void backward() const {
    Matrix w = has_integers() ? unpacked_weight() : float_weight();
    if (w.dtype == kBFloat16 && x_.dtype != kBFloat16) w = with_packs(call_, w, kFloat32);
    const Matrix dz = through_activation(w.dtype);
    if (call_.has("dx")) multiply(call_, dz, w.transposed(), {output("dx"), alpha_});
    if (w_.columns == 0) return;
    if (call_.has("dw")) {
      multiply(call_, with_packs(call_, x_.transposed(), w.dtype), dz, {output("dw"), alpha_});
    }
    if (!call_.has("dbias")) return;
    const Matrix ones = new_matrix(call_, w.dtype, 1, x_.rows);
    (is_double() ? fill_with_ones<double> : fill_with_ones<float>)(call_, ones);
    multiply(call_, ones, dz, {output("dbias")});
  }

 private:
  [[nodiscard]] bool is_double() const { return x_.dtype == kFloat64; }
  [[nodiscard]] bool has_integers() const { return is_packed_ && is_integer(compute_); }
  [[nodiscard]] bool has_blocks() const { return compute_ == Compute::kInt8Blocks; }

  [[nodiscard]] Matrix output(const char* name) const {
    return matrix_of(call_, call_.output(name));
  }

  [[nodiscard]] Matrix float_weight() const {
    if (!is_packed_) return w_;
    return call_.kept("w", kDerived,
                      [this](const Call& lasting) { return with_packs(lasting, w_, w_.dtype); });
  }

  [[nodiscard]] Digits rounded(const Matrix& lines) const {
    return has_blocks() ? round_to_blocks(call_, lines) : round_to_digits(call_, lines, compute_);
  }

  [[nodiscard]] Digits weight_digits() const {
    if (!is_packed_) return rounded(w_.transposed());
    Digits digits = call_.kept("w", kDerived, [this](const Call& lasting) {
      return split_into_digits(lasting, w_.transposed());
    });
    digits.scaling.scales = packed_scales_;
    return digits;
  }

  [[nodiscard]] Matrix unpacked_weight() const {
    const Matrix floats = new_matrix(call_, sum_type(x_.dtype), w_.rows, w_.columns);
    (is_double() ? unpack<double> : unpack<float>)(call_, w_, packed_scales_, has_blocks(), floats);
    return floats;
  }

  void apply(const Matrix& y, Activation activation) const {
    if (y.rows == 0 || y.columns == 0) return;
    Result result{.y = y, .alpha = alpha_, .activation = activation};
    if (call_.has("bias")) result.bias = matrix_of(call_, call_.input("bias"));
    if (compute_ == Compute::kFloat) {
      return multiply(call_, with_packs(call_, x_, x_.dtype), float_weight(), result);
    }
    if (compute_ == Compute::kBFloat16) {
      const Matrix w = w_.dtype == kBFloat16 ? float_weight() : with_packs(call_, w_, kBFloat16);
      return multiply(call_, with_packs(call_, x_, kBFloat16), w, result);
    }
    const Digits rows = rounded(x_);
    const Digits columns = weight_digits();
    if (has_blocks()) {
      return (is_double() ? multiply_blocks<double> : multiply_blocks<float>)(call_, rows, columns,
                                                                              result);
    }
    result.digits = rows.count;
    result.rows = rows.scaling;
    result.columns = columns.scaling;
    multiply(call_, rows.bytes, columns.bytes.transposed(), result);
  }

  /// After a smooth activation, dz has float's precision. As a sum of 16-bit floats, it keeps that
  /// and can still go to the matrix unit.
  [[nodiscard]] int terms_of_dz(DType dtype) const {
    if (activation_ == Activation::kRelu) return 1;
    return dtype == kFloat16 ? 2 : 3;
  }

  [[nodiscard]] Matrix through_activation(DType dtype) const {
    const Matrix grad = matrix_of(call_, call_.input("grad"));
    if (activation_ == Activation::kNone) return with_packs(call_, grad, dtype);
    Matrix z = new_matrix(call_, sum_type(dtype), grad.rows, grad.columns);
    const Matrix dz = z.dtype == dtype
                          ? z
                          : new_matrix(call_, dtype, grad.rows, grad.columns, terms_of_dz(dtype));
    z.columns = grad.columns;
    apply(z, Activation::kNone);
    dispatch<float, double, Float16, BFloat16>(
        dtype, [&]<class T>() { differentiate<T>(call_, activation_, z, grad, dz); });
    return dz;
  }

  const Call& call_;
  Compute compute_;
  Activation activation_;
  double alpha_;
  Matrix x_;
  /// As given, or a packed weight's values.
  Matrix w_;
  const double* packed_scales_;
  bool is_packed_;
};

}  // namespace
}  // namespace linear

void add_linear_kernels(extension::Library& library) {
  library.find("linear").kernel<float, double, Float16, BFloat16>(
      kDeviceType,
      []<class T>(const Call& call) { linear::Layer(call, linear::weight_of(call)).forward(); },
      extension::kStrided, {kPlansOnHost, "compute=bfloat16", "compute=int8_blocks"});
  library.find("linear_backward")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType,
          []<class T>(const Call& call) {
            linear::Layer(call, linear::weight_of(call)).backward();
          },
          extension::kStrided,
          {kPlansOnHost, "dx=None", "dw=None", "dbias=None", "compute=bfloat16",
           "compute=int8_blocks"});
}

}  // namespace oarlock::gpu
