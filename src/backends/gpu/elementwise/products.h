// matmul, sampled_matmul and sum. A thread has one number of a result.
#pragma once

#include <utility>

#include "backends/gpu/elementwise/backward.h"

namespace oarlock::gpu::elementwise {

/// A factor of a product. A sparse one is compressed, and a dense one has the call's type.
struct Factor {
  [[nodiscard]] Factor transposed() const {
    return {!is_turned, is_sparse, is_conjugated, lines,   data,
            columns,    rows,      column_step,   row_step};
  }
  [[nodiscard]] Factor adjoint() const {
    Factor other = transposed();
    other.is_conjugated = !is_conjugated;
    return other;
  }

  template <class T>
  [[nodiscard]] OARLOCK_DEVICE T at(int64_t place) const {
    const T value = static_cast<const T*>(data)[place];
    if constexpr (kIsComplex<T>) {
      if (is_conjugated) return conjugate(value);
    }
    return value;
  }
  template <class T>
  [[nodiscard]] OARLOCK_DEVICE T at(int64_t row, int64_t column) const {
    return at<T>(row * row_step + column * column_step);
  }

  /// Whether its lines are its columns.
  bool is_turned;
  bool is_sparse;
  bool is_conjugated;
  Lines lines;
  const void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

/// Of values with up to two dimensions, whose elements are those of such a matrix.
inline Factor dense_factor(const Call& call, const Values& given, int64_t rows, int64_t columns) {
  const Values values =
      given.source.has_table() ? packed(call, given, call.dtype()) : in_call_type(call, given);
  const int64_t first = values.steps.empty() ? 0 : values.steps.front().offset;
  const int64_t last = values.steps.empty() ? 0 : values.steps.back().offset;
  return {false, false, false, {}, values.source.data, rows, columns, first, last};
}

/// A vector is a row, or else a column. The entries keep their order.
inline Factor factor_of(const Call& call, const Array& array, bool is_column) {
  const Shape shape = padded(array.shape, 2);
  Factor factor{
      array.storage == Storage::kCsc, true, false, {}, array.data(), shape[0], shape[1], 0, 0};
  if (array.is_sparse()) {
    factor.lines = (factor.is_turned ? array : as_csr(call, array)).lines;
  } else {
    factor = dense_factor(call, array.values, shape[0], shape[1]);
  }
  return is_column && array.shape.size() == 1 ? factor.transposed() : factor;
}

/// Long sums are taken in parts of this many terms, so that their errors stay small.
inline constexpr int kTermsPerPart = 64;

template <class T, class Term>
OARLOCK_DEVICE T sum_of_terms(int64_t first, int64_t end, const Term& term) {
  T sum{};
  OARLOCK_ROLLED
  while (first < end) {
    T part{};
    OARLOCK_ROLLED
    for (const int64_t stop = smaller(first + kTermsPerPart, end); first < stop; ++first) {
      part = part + term(first);
    }
    sum = sum + part;
  }
  return sum;
}

template <class T>
struct SparseTimesDense {
  OARLOCK_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / b.columns;
    const int64_t column = item - row * b.columns;
    const auto term = [&](int64_t entry) {
      return a.at<T>(entry) * b.at<T>(a.lines.indices[entry], column);
    };
    out[is_turned ? column * a.rows + row : item] =
        sum_of_terms<T>(a.lines.offsets[row], a.lines.offsets[row + 1], term);
  }

  Factor a;
  Factor b;
  bool is_turned;
  T* out;
};

/// a @ b, or its transpose, row-major, where one is sparse.
inline void multiply_into(const Call& call, Factor a, const Factor& b, void* out,
                          bool is_turned = false) {
  if (!a.is_sparse) return multiply_into(call, b.transposed(), a.transposed(), out, true);
  if (a.is_turned) {
    const Values values = row_major(const_cast<void*>(a.data), call.dtype(), {a.lines.entries});
    const Array by_rows = csr_from_csc(call, {Storage::kCsc, {a.rows, a.columns}, a.lines, values});
    a.lines = by_rows.lines;
    a.data = by_rows.data();
  }
  visit_type(call.dtype(), [&]<class T>(T) {
    call.for_each(times(a.rows, b.columns),
                  SparseTimesDense<T>{a, b, is_turned, static_cast<T*>(out)});
  });
}

template <class T>
struct SampledProduct {
  OARLOCK_DEVICE void operator()(int64_t entry) const {
    const int64_t row = lines.line_of(entry);
    const int64_t column = lines.indices[entry];
    out[entry] = sum_of_terms<T>(
        0, a.columns, [&](int64_t step) { return a.at<T>(row, step) * b.at<T>(step, column); });
  }

  Lines lines;
  Factor a;
  Factor b;
  T* out;
};

inline void sample_into(const Call& call, const Factor& frame, const Factor& a, const Factor& b,
                        void* out) {
  if (frame.is_turned) {
    return sample_into(call, frame.transposed(), b.transposed(), a.transposed(), out);
  }
  visit_type(call.dtype(), [&]<class T>(T) {
    call.for_each(frame.lines.entries, SampledProduct<T>{frame.lines, a, b, static_cast<T*>(out)});
  });
}

/// The values of an output that has the storage and the pattern of `model`.
inline Values output_like(const Call& call, const char* name, const Array& model) {
  if (!model.is_sparse()) return values_of(call.raw_output(name).parts[0]);
  const Target target{model.storage, model.shape, model.lines.is_wide(), name};
  return target.with_lines_of(call, model.lines).values;
}

/// Sets the gradient of `operand`, which is `own` as a matrix, to left @ right.
inline void write_product_gradient(const Call& call, const char* name, const Array& operand,
                                   const Factor& own, const Factor& left, const Factor& right) {
  if (!call.has(name)) return;
  const Values out = output_like(call, name, operand);
  const bool is_direct = out.source.dtype == call.dtype();
  const Values to = is_direct ? out : new_values(call, call.dtype(), out.shape);
  own.is_sparse ? sample_into(call, own, left, right, to.source.data)
                : multiply_into(call, left, right, to.source.data);
  if (!is_direct) convert_into(call, to, out.source);
}

inline void run_matmul(const Call& call) {
  const std::vector<Array> both = read_operands(call, {"a", "b"});
  multiply_into(call, factor_of(call, both[0], false), factor_of(call, both[1], true),
                call.raw_output("out").parts[0].data);
}

inline void run_matmul_backward(const Call& call) {
  const std::vector<Array> all = read_operands(call, {"a", "b", "grad"});
  const Factor a = factor_of(call, all[0], false);
  const Factor b = factor_of(call, all[1], true);
  const Factor grad =
      dense_factor(call, at_every_cell(call, all[2], all[2].shape), a.rows, b.columns);
  write_product_gradient(call, "da", all[0], a, grad, b.adjoint());
  write_product_gradient(call, "db", all[1], b, a.adjoint(), grad);
}

inline void run_sampled(const Call& call) {
  const std::vector<Array> all = read_operands(call, {"s", "a", "b"}, /*unread=*/"s");
  sample_into(call, factor_of(call, all[0], false), factor_of(call, all[1], false),
              factor_of(call, all[2], true), output_like(call, "out", all[0]).source.data);
}

inline void run_sampled_backward(const Call& call) {
  std::vector<Array> all = read_operands(call, {"s", "a", "b", "grad"}, /*unread=*/"s");
  all[0].values = packed(call, values_at(call, all[3], all[0]), call.dtype());
  const Factor terms = factor_of(call, all[0], false);
  const Factor a = factor_of(call, all[1], false);
  const Factor b = factor_of(call, all[2], true);
  write_product_gradient(call, "da", all[1], a, terms, b.adjoint());
  write_product_gradient(call, "db", all[2], b, a.adjoint(), terms);
}

/// With 1 along each axis that is added up.
inline Shape summed_shape(const Call& call, Shape shape) {
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (call.attribute_or("axis", axis) == axis) shape[axis] = 1;
  }
  return shape;
}

inline void run_sum(const Call& call) {
  const Array a = read_operands(call, {"a"})[0];
  const Source out = values_of(call.raw_output("out").parts[0]).source;
  const Shape shape = summed_shape(call, a.shape);
  if (element_count(shape) == 0) return;
  convert_into(call, gather(call, a, dense_array(row_major(out.data, out.dtype, shape))), out);
}

inline void run_sum_backward(const Call& call) {
  const std::vector<Array> both = read_operands(call, {"a", "grad"});
  const Array& a = both[0];
  const Values grad = packed(call, at_every_cell(call, both[1], both[1].shape), call.dtype());
  const Array spread =
      dense_array(row_major(grad.source.data, call.dtype(), summed_shape(call, a.shape)));
  const Values out = output_like(call, "da", a);
  if (element_count(out.shape) > 0) convert_into(call, values_at(call, spread, a), out.source);
}

}  // namespace oarlock::gpu::elementwise
