// Bringing arrays into the form that the product reads.
#pragma once

#include <cstdint>

#include "backends/gpu/product/matrix.h"
#include "backends/gpu/walk.h"

namespace oarlock::gpu::linear {

/// The dimensions that count an array's rows.
using Stack = Walk<int64_t, 1>;

/// The stack says where the rows of `from` start.
inline void copy_rows(const Call& call, Matrix from, const Stack& stack, const Matrix& to) {
  from.row_stride = 1;
  for_each_quad(call, to, [=] __device__(Place place) {
    int64_t start[1] = {};
    stack.advance(0, place.row, start);
    if (to.holds<double>()) {
      store_quad(to, place, load_quad<double>(from, {start[0], place.column}));
    } else {
      store_quad(to, place, load_quad<float>(from, {start[0], place.column}));
    }
  });
}

inline constexpr int kSquare = 32;
inline constexpr int kSquareQuads = kSquare / kQuad;
inline constexpr int kSquareThreads = kSquare * kSquareQuads;
inline constexpr int kSquareStride = kSquare + 1;

OARLOCK_ANYWHERE int64_t count_squares(const Matrix& matrix) {
  return ceil_div(matrix.rows, kSquare) * ceil_div(matrix.columns, kSquare);
}

/// Turns each square in shared memory, so that both reads and writes go along rows.
template <class Real>
__global__ void transpose(Matrix from, Matrix to) {
  Real* shared = shared_memory<Real>();
  const int line = thread_index() / kSquareQuads;
  const int first = thread_index() % kSquareQuads * kQuad;
  const int64_t across = ceil_div(to.columns, kSquare);
  for (const int64_t square : items_of_block(count_squares(to))) {
    const Place corner{square / across * kSquare, square % across * kSquare};
    Quad<Real> quad{};
    if (corner.column + line < from.rows) {
      quad = load_quad<Real>(from, {corner.column + line, corner.row + first});
    }
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      shared[(first + item) * kSquareStride + line] = quad.items[item];
    }
    __syncthreads();
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      quad.items[item] = shared[line * kSquareStride + first + item];
    }
    if (corner.row + line < to.rows) {
      store_quad(to, {corner.row + line, corner.column + first}, quad);
    }
    __syncthreads();
  }
}

/// The rows of [..., columns]. They are copied only if they are not evenly spaced.
inline Matrix matrix_of(const Call& call, const AnyView& view) {
  Stack stack;
  int64_t rows = 1;
  for (int axis = view.rank() - 2; axis >= 0; --axis) {
    stack.add({view.shape(axis), {view.stride(axis)}});
    rows *= view.shape(axis);
  }
  const Matrix matrix{.data = view.handle(),
                      .dtype = view.dtype(),
                      .rows = rows,
                      .columns = view.shape(-1),
                      .row_stride = stack.rank == 0 ? view.shape(-1) : stack.axes[0].steps[0],
                      .column_stride = view.stride(-1)};
  if (stack.rank <= 1) return matrix;
  Matrix copy = new_matrix(call, matrix.dtype, rows, matrix.columns);
  copy.columns = matrix.columns;
  copy_rows(call, matrix, stack, copy);
  return copy;
}

/// The matrix itself if it has packs and that type. Otherwise a copy, padded with zeros.
inline Matrix with_packs(const Call& call, const Matrix& matrix, DType dtype) {
  if (matrix.has_packs() && matrix.dtype == dtype) return matrix;
  const Matrix copy = new_matrix(call, dtype, matrix.rows, matrix.columns);
  if (matrix.row_stride == 1 && matrix.column_stride != 1) {
    const int shared_bytes = kSquare * kSquareStride * sum_type(dtype).bits / 8;
    call.launch(dtype == kFloat64 ? transpose<double> : transpose<float>,
                {count_squares(copy), kSquareThreads, shared_bytes}, matrix.transposed(), copy);
  } else {
    Stack stack;
    stack.add({matrix.rows, {matrix.row_stride}});
    copy_rows(call, matrix, stack, copy);
  }
  return copy;
}

}  // namespace oarlock::gpu::linear
