// The gradients, as two more products. With dz = grad * activation'(z):
// dx = alpha * dz @ wᵀ, dw = alpha * xᵀ @ dz, and dbias is the sum of dz's rows.
#include <algorithm>
#include <array>

#include "backends/cpu/linear/driver.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace oarlock::cpu {
namespace {

/// A row-major matrix of our own.
template <class T>
struct Scratch {
  Scratch(int64_t count, int64_t width)
      : memory(count, width), rows(memory.data(), count, width, width) {}

  [[nodiscard]] Rows<const T> read() const {
    return {rows.data, rows.count, rows.width, rows.stride};
  }

  Buffer<T> memory;
  Rows<T> rows;
};

template <class T>
void gather_row(const Rows<const T>& from, int64_t row, T* to, const MicroKernels& kernels) {
  kernels.of<T>().gather({from[row], 1, from.width, 0, from.step}, to, 0);
}

int threads_over(int64_t rows, int64_t columns) {
  return threads_for(static_cast<double>(rows) * static_cast<double>(columns));
}

/// `matrix`, or a copy in `scratch` if it cannot be transposed as it is.
template <class T>
Rows<const T> evened(const Rows<const T>& matrix, std::optional<Scratch<T>>& scratch,
                     const MicroKernels& kernels) {
  if (matrix.is_even()) return matrix;
  scratch.emplace(matrix.count, matrix.width);
  parallel_for(matrix.count, threads_over(matrix.count, matrix.width),
               [&](int64_t row) { gather_row(matrix, row, scratch->rows[row], kernels); });
  return scratch->read();
}

template <class T>
Rows<const T> through_activation(layer::Problem<T> problem, const Rows<const T>& grad,
                                 std::optional<Scratch<T>>& scratch, const MicroKernels& kernels) {
  const Activation activation = std::exchange(problem.settings.activation, Activation::kNone);
  if (activation == Activation::kNone || grad.width == 0) return evened(grad, scratch, kernels);
  const Rows<T>& z = scratch.emplace(grad.count, grad.width).rows;
  run_layer(problem, z, kernels);
  parallel_workers(z.count, threads_over(z.count, z.width), [&](TaskQueue& queue) {
    const Buffer<T> gathered(grad.step == 1 ? 0 : grad.width);
    while (queue.take(/*in_a_row=*/64)) {
      const int64_t row = queue.task();
      if (grad.step != 1) gather_row(grad, row, gathered.data(), kernels);
      kernels.of<T>().differentiate(activation, grad.step == 1 ? grad[row] : gathered.data(),
                                    z[row], z.width);
    }
  });
  return scratch->read();
}

template <class T>
void add_up_rows(const Rows<const T>& dz, T* dbias) {
  constexpr int64_t kColumns = 256;
  parallel_for(ceil_div(dz.width, kColumns), threads_over(dz.count, dz.width), [&](int64_t task) {
    const int64_t columns = std::min(kColumns, dz.width - task * kColumns);
    const int64_t step = dz.step;
    std::array<double, kColumns> sums{};
    for (int64_t row = 0; row < dz.count; ++row) {
      const T* values = dz[row] + task * kColumns * step;
      for (int64_t column = 0; column < columns; ++column) {
        sums[column] += values[column * step];
      }
    }
    std::copy_n(sums.begin(), columns, dbias + task * kColumns);
  });
}

}  // namespace

template <class T>
void linear_backward(const KernelCall& call, const MicroKernels& kernels) {
  const auto problem = layer::Problem<T>::of(call.arguments);
  const Rows<const T> grad(std::get<TensorView>(call.arguments.inputs[layer::kGrad]));
  const layer::FloatWeight weight(call.arguments.inputs[layer::kW]);
  const layer::Settings in_float{.alpha = problem.settings.alpha};
  std::optional<Scratch<T>> own_dz;
  std::optional<Scratch<T>> own_x;

  const Rows<const T> dz = through_activation(problem, grad, own_dz, kernels);
  const Rows<const T> w(weight.view());
  run_layer<T>({.x = dz, .w = w.transposed(), .settings = in_float}, Rows<T>(call.outputs[0]),
               kernels);
  if (w.count > 0 && w.width > 0) {
    const Rows<const T> x = evened(problem.x, own_x, kernels);
    run_layer<T>({.x = x.transposed(), .w = dz, .settings = in_float}, Rows<T>(call.outputs[1]),
                 kernels);
  }
  add_up_rows(dz, call.outputs[2].data<T>());
}

template void linear_backward<float>(const KernelCall&, const MicroKernels&);
template void linear_backward<double>(const KernelCall&, const MicroKernels&);

}  // namespace oarlock::cpu
