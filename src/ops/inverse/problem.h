// Checked calls of the inverse and its gradient, as typed matrices.
#pragma once

#include <cmath>
#include <limits>
#include <optional>

#include "ops/inverse/definition.h"
#include "ops/inverse/matrices.h"

namespace oarlock::inversion {

[[noreturn]] void throw_singular(const Dims& shape, int64_t index, int step);

/// A call of `inverse` or of `inverse_ex`.
template <class T>
class Problem {
 public:
  using Real = RealOf<T>;

  explicit Problem(const KernelCall& call)
      : a(std::get<TensorView>(call.arguments.inputs[0])), y(call.outputs[0]) {
    if (call.outputs.size() == 1) return;
    info_.emplace(call.outputs[1]);
    rcond_.emplace(call.outputs[2]);
  }

  [[nodiscard]] bool wants_verdicts() const { return info_.has_value(); }

  /// Takes the verdict on a matrix, where `step` is that of a zero pivot, or else 0. Unless
  /// verdicts are wanted, it throws for a singular matrix, and need not hear of the others.
  void record(int64_t index, int step, Real rcond) const {
    if (step != 0) {
      if (!is_finite(index)) step = 0;
      rcond = step != 0 ? 0 : kNan;
    }
    if (wants_verdicts()) {
      (*info_)[index] = step;
      (*rcond_)[index] = rcond;
    } else if (step != 0) {
      throw_singular(a.view.shape(), index, step);
    }
  }

  /// For a batch with no entries. As in LAPACK, order 0 counts as perfectly conditioned.
  void record_all_as_empty() const {
    if (!wants_verdicts()) return;
    for (int64_t index = 0; index < a.batch.count(); ++index) {
      record(index, 0, 1);
    }
  }

  /// For a matrix whose elimination stopped at this step, or with kBrokeDown.
  void give_up_on(int64_t index, int step) const {
    for (int64_t row = 0; row < y.n; ++row) {
      std::fill_n(reinterpret_cast<Real*>(y[index] + row * y.stride), y.n * kPartsOf<T>, kNan);
    }
    record(index, std::max(step, 0), kNan);
  }

  Matrices<const T> a;
  Matrices<T> y;

 private:
  static constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

  template <class Value>
  struct OnePerMatrix {
    explicit OnePerMatrix(const MutableTensorView& view)
        : data(view.data<Value>()), batch(view.shape(), view.strides(), 0) {}
    Value& operator[](int64_t index) const { return data[batch[index]]; }

    Value* data;
    BatchOffsets batch;
  };

  [[nodiscard]] bool is_finite(int64_t index) const {
    if (a.view.dtype() != dtype_of<T>()) return true;
    const T* matrix = a[index];
    for (int64_t row = 0; row < a.n; ++row) {
      for (int64_t column = 0; column < a.n; ++column) {
        const T value = matrix[row * a.stride + column * a.step];
        if (!std::isfinite(std::real(value)) || !std::isfinite(std::imag(value))) return false;
      }
    }
    return true;
  }

  std::optional<OnePerMatrix<int32_t>> info_;
  std::optional<OnePerMatrix<Real>> rcond_;
};

/// da = -y^H grad y^H.
template <class T>
struct BackwardProblem {
  explicit BackwardProblem(const KernelCall& call)
      : y(std::get<TensorView>(call.arguments.inputs[kY])),
        grad(std::get<TensorView>(call.arguments.inputs[kGrad])),
        da(call.outputs[0]) {}

  Matrices<const T> y;
  Matrices<const T> grad;
  Matrices<T> da;
};

}  // namespace oarlock::inversion
