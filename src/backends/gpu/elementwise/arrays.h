// Operands and results, in any storage.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/values.h"

namespace oarlock::gpu::elementwise {

/// A sparse vector counts as CSR, so a row-sparse array has two dimensions or more.
enum class Storage { kDense, kCsr, kCsc, kRowSparse };

inline Storage storage_of(const OarlockArgument& argument) {
  if (argument.kind == OARLOCK_CSC) return Storage::kCsc;
  if (argument.kind == OARLOCK_ROW_SPARSE && argument.ndim > 1) return Storage::kRowSparse;
  const bool is_sparse = argument.kind == OARLOCK_CSR || argument.kind == OARLOCK_ROW_SPARSE;
  return is_sparse ? Storage::kCsr : Storage::kDense;
}

inline Shape shape_of(const OarlockArgument& argument) {
  return {argument.shape, argument.shape + argument.ndim};
}

/// A sparse one's values are row-major. A dense one's have no table.
struct Array {
  [[nodiscard]] bool is_sparse() const { return storage != Storage::kDense; }
  [[nodiscard]] void* data() const { return values.source.data; }

  Storage storage;
  Shape shape;
  Lines lines;
  Values values;
};

inline Array dense_array(const Values& values) {
  return {Storage::kDense, values.shape, {}, values};
}

/// With leading sizes of 1 up to `rank`.
inline Shape padded(const Shape& shape, size_t rank) {
  Shape longer(rank, 1);
  std::copy_backward(shape.begin(), shape.end(), longer.end());
  return longer;
}

/// The sizes of a sparse array's lines.
inline Lines lines_for(Storage storage, const Shape& shape, int64_t entries) {
  if (storage == Storage::kCsc) return {shape[1], shape[0], entries};
  if (storage == Storage::kCsr && shape.size() == 2) return {shape[0], shape[1], entries};
  return {1, shape[0], entries};
}

/// A sparse array that is yet to be made, since its entries are not counted.
struct Target {
  [[nodiscard]] Array allocate(const Call& call, int64_t entries) const {
    Lines lines = lines_for(storage, shape, entries);
    if (output == nullptr) {
      const Shape stored =
          with_first_size(storage == Storage::kRowSparse ? shape : Shape(1), entries);
      return {storage, shape, new_lines(call, lines, is_wide),
              new_values(call, call.dtype(), stored)};
    }
    const bool wide = is_wide || lines.needs_wide();
    call.allocate_sparse(output, wide ? kInt64 : kInt32, entries);
    const OarlockArgument& made = call.raw_output(output);
    const bool has_offsets = made.kind != OARLOCK_ROW_SPARSE;
    lines.offsets = has_offsets ? Indices{made.parts[0].data, wide} : new_indices(call, 2, wide);
    lines.indices = {made.parts[1].data, wide};
    return {storage, shape, lines, values_of(made.parts[2])};
  }

  [[nodiscard]] Array with_lines_of(const Call& call, const Lines& lines) const {
    Array array = allocate(call, lines.entries);
    copy_lines(call, lines, array.lines);
    return array;
  }

  Storage storage;
  Shape shape;
  /// If not, its indices are int32 where they fit.
  bool is_wide;
  /// The name of the call's output that it is, or null for scratch.
  const char* output = nullptr;
};

}  // namespace oarlock::gpu::elementwise
