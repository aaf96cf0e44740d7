// da = -y^H grad y^H. Small matrices stay in shared memory between the two products.
#pragma once

#include <algorithm>

#include "backends/gpu/inverse/product.h"
#include "backends/gpu/inverse/stack.h"

namespace oarlock::gpu::inversion {

template <class T>
struct BackwardProblem {
  const T* y;
  const T* grad;
  T* da;
  int64_t count;
  int n;
};

inline constexpr int kPatchSide = 4;
template <class T>
inline constexpr int kPatchThreads = sizeof(T) == 16 ? 128 : 256;

/// A matrix in shared memory, read as a Factor is.
template <class T>
struct Lines {
  const T* data;
  int line_stride;
  int depth_stride;
};

/// One thread's part of a small product. Its lines are spread out, so that neighbouring threads
/// read neighbouring lines.
template <class T>
class Patch {
 public:
  /// A matrix has `side` patches each way.
  OARLOCK_DEVICE Patch(int n, int side, int number)
      : n_(n), side_(side), row_(number / side), column_(number % side) {}

  /// add_term(left, right, sum) gives the next sum.
  template <class AddTerm>
  OARLOCK_DEVICE void multiply(Lines<T> left, Lines<T> right, AddTerm add_term) {
    const T* lefts[kPatchSide];
    const T* rights[kPatchSide];
    OARLOCK_UNROLL
    for (int own = 0; own < kPatchSide; ++own) {
      lefts[own] = left.data + smaller(row_ + own * side_, n_ - 1) * left.line_stride;
      rights[own] = right.data + smaller(column_ + own * side_, n_ - 1) * right.line_stride;
    }
    for_each_sum([](T& sum, int, int) { sum = T{}; });
    OARLOCK_ROLLED
    for (int depth = 0; depth < n_; ++depth) {
      for_each_sum([&](T& sum, int down, int across) {
        sum = add_term(*lefts[down], *rights[across], sum);
      });
      OARLOCK_UNROLL
      for (int own = 0; own < kPatchSide; ++own) {
        lefts[own] += left.depth_stride;
        rights[own] += right.depth_stride;
      }
    }
  }

  OARLOCK_DEVICE void write(T* matrix, int stride) {
    for_each_sum([&](const T& sum, int down, int across) {
      const int row = row_ + down * side_;
      const int column = column_ + across * side_;
      if (row < n_ && column < n_) matrix[row * stride + column] = sum;
    });
  }

 private:
  template <class Visit>
  OARLOCK_DEVICE void for_each_sum(Visit visit) {
    OARLOCK_UNROLL
    for (int down = 0; down < kPatchSide; ++down) {
      OARLOCK_UNROLL
      for (int across = 0; across < kPatchSide; ++across) {
        visit(sums_[down][across], down, across);
      }
    }
  }

  int n_;
  int side_;
  int row_;
  int column_;
  T sums_[kPatchSide][kPatchSide] = {};
};

template <class T>
__global__ __launch_bounds__(kPatchThreads<T>,
                             2) void differentiate_in_shared(BackwardProblem<T> problem,
                                                             Stack stack, int per_block,
                                                             int64_t blocks) {
  constexpr int kShare = kPatchSide * kPatchSide;
  const int side = ceil_div(stack.n, kPatchSide);
  const int own = thread_index() / (side * side);
  const int stride = stack.row_stride;
  T* const all_y = shared_memory<T>();
  T* const all_work = all_y + per_block * stack.matrix_stride;
  const T* const y = all_y + own * stack.matrix_stride;
  // This holds grad, then the first product, and then da.
  T* const work = all_work + own * stack.matrix_stride;

  for (const int64_t item : items_of_block(blocks)) {
    const int64_t first = item * per_block;
    const int64_t start = first * stack.n * stack.n;
    const int matrices = at_most(per_block, problem.count - first);
    T y_share[kShare] = {};
    T grad_share[kShare] = {};
    stack.fetch<kPatchThreads<T>>(problem.y + start, matrices, y_share);
    stack.fetch<kPatchThreads<T>>(problem.grad + start, matrices, grad_share);
    stack.deliver<kPatchThreads<T>>(y_share, matrices, all_y);
    stack.deliver<kPatchThreads<T>>(grad_share, matrices, all_work);
    __syncthreads();

    Patch<T> patch(stack.n, side, thread_index() % (side * side));
    const auto replace_work = [&](Lines<T> left, Lines<T> right, auto add_term) {
      if (own < matrices) patch.multiply(left, right, add_term);
      __syncthreads();
      if (own < matrices) patch.write(work, stride);
      __syncthreads();
    };
    replace_work({work, stride, 1}, {y, stride, 1},
                 [](T grad, T entry, T sum) { return multiply_add(-grad, conjugate(entry), sum); });
    replace_work({y, 1, stride}, {work, 1, stride}, [](T entry, T product, T sum) {
      return multiply_add(conjugate(entry), product, sum);
    });
    stack.store<kPatchThreads<T>, kShare>(all_work, matrices, problem.da + start);
    __syncthreads();
  }
}

/// Returns false if a block cannot hold a matrix.
template <class T>
bool try_in_shared(const Call& call, const BackwardProblem<T>& problem) {
  const int side = ceil_div(problem.n, kPatchSide);
  if (int64_t{side} * side > kPatchThreads<T>) return false;
  const Stack stack(problem.n);
  const int bytes = 2 * stack.matrix_stride * int{sizeof(T)};
  const int room = call.chip().shared_bytes;
  if (bytes > room) return false;
  // Two blocks should fit a processor, so that one's loads overlap another's sums.
  const int per_block = std::max(1, std::min(kPatchThreads<T> / (side * side), room / 2 / bytes));
  const int64_t blocks = ceil_div(problem.count, per_block);
  call.launch(differentiate_in_shared<T>, {blocks, kPatchThreads<T>, per_block * bytes}, problem,
              stack, per_block, blocks);
  return true;
}

template <class T>
void differentiate(const Call& call, const BackwardProblem<T>& problem) {
  if (try_in_shared(call, problem)) return;
  const int n = problem.n;
  const auto batch_of = [&](const T* data) {
    return batch_at(data, problem.count, n, n, n, int64_t{n} * n);
  };
  const auto count = static_cast<int>(problem.count);
  const Matrix adjoint = new_matrix(call, dtype_of<T>(), n, n, count);
  const T* const y = problem.y;
  call.for_each(problem.count * n * adjoint.columns, [=] __device__(int64_t place) {
    const int64_t line = place / adjoint.columns;
    const int64_t column = place - line * adjoint.columns;
    static_cast<T*>(adjoint.data)[place] =
        column < n ? conjugate(y[(line / n * n + column) * n + line % n]) : T{};
  });
  const Matrix first = new_matrix(call, dtype_of<T>(), n, n, count);
  multiply<T>(call, adjoint, batch_of(problem.grad), {first, Outcome::kNegatedSums});
  multiply<T>(call, first, adjoint, {batch_of(problem.da), Outcome::kSums});
}

}  // namespace oarlock::gpu::inversion
