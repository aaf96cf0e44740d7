// The gradients, as two more products. With dz = grad * activation'(z):
// dx = alpha * dz @ wᵀ, dw = alpha * xᵀ @ dz, and dbias is the sum of dz's rows.
#include <algorithm>
#include <array>

#include "backends/cpu/linear/driver.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "core/numbers.h"

namespace oarlock::cpu {
namespace {

int threads_over(const Rows& matrix) {
  return threads_for(static_cast<double>(matrix.count) * static_cast<double>(matrix.width));
}

/// A matrix, or a copy in `scratch` if it cannot be transposed as it is.
Rows evened(const TensorView& view, std::optional<Tensor>& scratch) {
  const Rows matrix(view);
  return matrix.is_even() ? matrix : Rows(scratch.emplace(converted(view, view.dtype())));
}

/// Part of a row, in the type of the sums: where it lies, or else in `scratch`.
template <class T>
const T* read_part(const Patch& part, T* scratch, const MicroKernels& kernels) {
  if (part.step == 1 && part.dtype == dtype_of<T>()) return reinterpret_cast<const T*>(part.data);
  kernels.gather(part, scratch, 0);
  return scratch;
}

template <class T>
Rows through_activation(layer::Problem problem, const TensorView& given,
                        std::optional<Tensor>& scratch, const MicroKernels& kernels) {
  const Activation activation = std::exchange(problem.settings.activation, Activation::kNone);
  if (activation == Activation::kNone || problem.columns() == 0) return evened(given, scratch);
  const Rows grad(given);
  const MutableRows z(scratch.emplace(dtype_of<T>(), Dims{grad.count, grad.width}));
  run_layer<T>(problem, z, kernels);
  parallel_workers(z.count, threads_over(grad), [&](TaskQueue& queue) {
    const Buffer<T> gathered(grad.width);
    while (queue.take(/*in_a_row=*/64)) {
      const int64_t row = queue.task();
      const T* values = read_part(Patch::of(grad, row, 1, 0, grad.width), gathered.data(), kernels);
      kernels.of<T>().differentiate(activation, values, reinterpret_cast<T*>(z.at(row)), z.width);
    }
  });
  return Rows(*scratch);
}

template <class T>
void add_up_rows(const Rows& dz, const MutableRows& dbias, const MicroKernels& kernels) {
  constexpr int64_t kColumns = 256;
  parallel_parts(dz.width, kColumns, threads_over(dz), [&](int64_t first, int64_t end) {
    const int64_t columns = end - first;
    std::array<double, kColumns> sums{};
    std::array<T, kColumns> scratch;
    for (int64_t row = 0; row < dz.count; ++row) {
      const T* values = read_part(Patch::of(dz, row, 1, first, columns), scratch.data(), kernels);
      for (int64_t column = 0; column < columns; ++column) {
        sums[column] += values[column];
      }
    }
    std::copy_n(sums.begin(), columns, scratch.begin());
    kernels.stored_as(dbias.dtype).put(scratch.data(), columns, dbias.at(0, first));
  });
}

}  // namespace

template <class T>
void linear_backward(Call& call, const MicroKernels& kernels) {
  const auto problem = layer::Problem::of(call);
  const layer::Settings in_float{.alpha = problem.settings.alpha};
  std::optional<Tensor> own_dz;
  std::optional<Tensor> own_x;

  const Rows dz = through_activation<T>(problem, call.input("grad"), own_dz, kernels);
  if (call.has("dx")) {
    const Elements w = layer::float_weight(call);
    run_layer<T>({.x = dz, .w = Rows(w).transposed(), .settings = in_float},
                 MutableRows(call.output("dx")), kernels);
  }
  if (call.has("dw") && call.output("dw").size() > 0) {
    const Rows x = evened(call.input("x"), own_x);
    run_layer<T>({.x = x.transposed(), .w = dz, .settings = in_float},
                 MutableRows(call.output("dw")), kernels);
  }
  if (call.has("dbias")) add_up_rows<T>(dz, MutableRows(call.output("dbias")), kernels);
}

template void linear_backward<float>(Call&, const MicroKernels&);
template void linear_backward<double>(Call&, const MicroKernels&);

}  // namespace oarlock::cpu
