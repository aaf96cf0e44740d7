// The definition of the inverse: the second look, which other kernels take only when in doubt.
#include "base/memory.h"
#include "ops/inverse/definition.h"
#include "ops/inverse/problem.h"
#include "ops/inverse/second_look/pool_team.h"

namespace oarlock::inversion {
namespace {

template <class T>
void invert(const KernelCall& call) {
  const Problem<T> problem(call);
  const int64_t n = problem.a.n;
  if (problem.y.view.size() == 0) return problem.record_all_as_empty();
  const Buffer<T> copy(n, n);
  const Buffer<second_look::Line> lines(n);
  const Buffer<second_look::Wide> wides(second_look::count_wides(static_cast<int>(n), kPartsOf<T>));
  for (int64_t index = 0; index < problem.a.batch.count(); ++index) {
    problem.record(
        index, second_look::look_again(second_look::PoolTeam{1}, problem.input(index, copy.data()),
                                       problem.output(index), lines.data(), wides.data()));
  }
}

/// to(row, column) = the sum over k of a(row, k) * b(k, column).
template <class T, class A, class B>
void multiply(int64_t n, const A& a, const B& b, T* to) {
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t column = 0; column < n; ++column) {
      T sum = 0;
      for (int64_t k = 0; k < n; ++k) {
        sum += a(row, k) * b(k, column);
      }
      to[row * n + column] = sum;
    }
  }
}

template <class T>
void differentiate(const KernelCall& call) {
  const BackwardProblem<T> problem(call);
  if (problem.da.view.size() == 0) return;
  const int64_t n = problem.y.n;
  const Buffer<T> y(n, n);
  const Buffer<T> grad(n, n);
  const Buffer<T> product(n, n);
  const auto adjoint = [&](int64_t i, int64_t j) { return conjugate(y[j * n + i]); };
  const auto minus_grad = [&](int64_t i, int64_t j) { return -grad[i * n + j]; };
  const auto first_product = [&](int64_t i, int64_t j) { return product[i * n + j]; };
  for (int64_t index = 0; index < problem.y.batch.count(); ++index) {
    problem.y.read(index, 1, y.data());
    problem.grad.read(index, 1, grad.data());
    multiply(n, minus_grad, adjoint, product.data());
    multiply(n, adjoint, first_product, grad.data());
    problem.da.write(index, 1, grad.data());
  }
}

}  // namespace

std::vector<Kernel> reference_kernels() {
  std::vector<Kernel> kernels;
  for_each_type([&]<class T>(T) {
    kernels.push_back({kForward, dtype_of<T>(), invert<T>});
    kernels.push_back({kWithVerdicts, dtype_of<T>(), invert<T>});
    kernels.push_back({kBackward, dtype_of<T>(), differentiate<T>});
  });
  return kernels;
}

}  // namespace oarlock::inversion
