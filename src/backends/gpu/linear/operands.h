// Bringing arrays into the form that the product reads.
#pragma once

#include <cstdint>

#include "backends/gpu/linear/memory.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::linear {

inline Format format_of(DType dtype) {
  if (dtype.is_integer()) {
    return dtype.bits == 8 ? Format::kInt8 : dtype.bits == 16 ? Format::kInt16 : Format::kInt32;
  }
  if (dtype == kFloat16) return Format::kFloat16;
  if (dtype == kBFloat16) return Format::kBFloat16;
  return dtype == kFloat32 ? Format::kFloat32 : Format::kFloat64;
}

/// The dimensions that count an array's rows, innermost first, with even neighbours merged.
struct Stack {
  static constexpr int kMaxAxes = 16;

  void add(int64_t size, int64_t stride) {
    if (size == 1) return;
    if (axes > 0 && stride == strides[axes - 1] * sizes[axes - 1]) {
      sizes[axes - 1] *= size;
      return;
    }
    sizes[axes] = size;
    strides[axes++] = stride;
  }

  int axes = 0;
  int64_t sizes[kMaxAxes] = {};
  int64_t strides[kMaxAxes] = {};
};

/// The stack says where the rows of `from` start.
template <class Real>
__global__ void copy_rows(Matrix from, Stack stack, Matrix to) {
  from.row_stride = 1;
  for (const int64_t quad : items_of_thread(count_quads(to))) {
    const Place place = place_of_quad(to, quad);
    int64_t start = 0;
    int64_t rest = place.row;
    for (int axis = 0; axis < stack.axes; ++axis) {
      start += rest % stack.sizes[axis] * stack.strides[axis];
      rest /= stack.sizes[axis];
    }
    store_quad(to, place, load_quad<Real>(from, {start, place.column}));
  }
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

inline void copy_stacked(const Call& call, const Matrix& from, const Stack& stack,
                         const Matrix& to) {
  Queue(call).launch(to.format == Format::kFloat64 ? copy_rows<double> : copy_rows<float>,
                     threads_for(count_quads(to)), from, stack, to);
}

/// The rows of [..., columns]. They are copied only if they are not evenly spaced.
inline Matrix matrix_of(const Call& call, const AnyView& view) {
  Stack stack;
  int64_t rows = 1;
  for (int axis = view.rank() - 2; axis >= 0; --axis) {
    stack.add(view.shape(axis), view.stride(axis));
    rows *= view.shape(axis);
  }
  const Matrix matrix{.data = view.handle(),
                      .format = format_of(view.dtype()),
                      .rows = rows,
                      .columns = view.shape(-1),
                      .row_stride = stack.axes == 0 ? view.shape(-1) : stack.strides[0],
                      .column_stride = view.stride(-1)};
  if (stack.axes <= 1) return matrix;
  Matrix copy = Memory(call).matrix(matrix.format, rows, matrix.columns);
  copy.columns = matrix.columns;
  copy_stacked(call, matrix, stack, copy);
  return copy;
}

/// The matrix itself if it has packs and that format. Otherwise a copy, padded with zeros.
inline Matrix with_packs(const Memory& memory, const Matrix& matrix, Format format) {
  if (matrix.has_packs() && matrix.format == format) return matrix;
  const Matrix copy = memory.matrix(format, matrix.rows, matrix.columns);
  if (matrix.row_stride == 1 && matrix.column_stride != 1) {
    const int shared_bytes = kSquare * kSquareStride * bytes_of(sum_format(format));
    Queue(memory.call())
        .launch(format == Format::kFloat64 ? transpose<double> : transpose<float>,
                {count_squares(copy), kSquareThreads, shared_bytes}, matrix.transposed(), copy);
  } else {
    Stack stack;
    stack.add(matrix.rows, matrix.row_stride);
    copy_stacked(memory.call(), matrix, stack, copy);
  }
  return copy;
}

}  // namespace oarlock::gpu::linear
