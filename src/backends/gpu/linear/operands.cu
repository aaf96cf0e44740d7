#include "backends/gpu/linear/operands.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::linear {
namespace {

Format format_of(DType dtype) {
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

constexpr int kSquare = 32;
constexpr int kSquareQuads = kSquare / kQuad;
constexpr int kSquareThreads = kSquare * kSquareQuads;
constexpr int kSquareStride = kSquare + 1;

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

void copy_stacked(const Call& call, const Matrix& from, const Stack& stack, const Matrix& to) {
  Queue(call).launch(to.format == Format::kFloat64 ? copy_rows<double> : copy_rows<float>,
                     threads_for(count_quads(to)), from, stack, to);
}

}  // namespace

void* Memory::allocate(int64_t count, int64_t bytes_each) const {
  if (bytes_each > 0 && count > INT64_MAX / bytes_each) {
    fail<MemoryError>("cannot allocate ", count, " items of ", bytes_each, " bytes");
  }
  const int64_t bytes = count * bytes_each;
  if (bytes == 0) return nullptr;
  if (keeper_ == nullptr) return scratch<uint8_t>(call_, bytes);
  const Queue queue(call_);
  void* memory = nullptr;
  check(OARLOCK_GPU(Malloc)(&memory, bytes), "allocate a packed weight");
  // Freeing this kind of memory waits for every stream.
  keeper_->emplace_back(memory, [](void* own) { static_cast<void>(OARLOCK_GPU(Free)(own)); });
  return memory;
}

Matrix Memory::matrix(Format format, int64_t rows, int64_t columns, int terms) const {
  const int64_t count = kPackBytes / bytes_of(format);
  const int64_t padded = ceil_div(columns, count) * count;
  void* data = allocate(rows, padded * bytes_of(format) * terms);
  return {data, format, rows, padded, padded, 1, terms, terms == 1 ? 0 : rows * padded};
}

Matrix matrix_of(const Call& call, const AnyView& view) {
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

Matrix with_packs(const Memory& memory, const Matrix& matrix, Format format) {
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
