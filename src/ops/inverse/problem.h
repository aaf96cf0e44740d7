// Checked calls of the inverse and its gradient, as typed matrices.
#pragma once

#include <optional>

#include "core/call.h"
#include "ops/inverse/matrices.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::inversion {

[[noreturn]] void throw_singular(const Dims& shape, int64_t index, int step);

/// A call of `inverse` or of `inverse_ex`.
template <class T>
class Problem {
  MutableTensorView y_view_;

 public:
  using Real = RealOf<T>;

  explicit Problem(Call& call) : y_view_(call.output("y")), a(call.input("a")), y(y_view_) {
    if (call.results.size() == 1) return;
    info_.emplace(call.output("info"));
    rcond_.emplace(call.output("rcond"));
  }
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;

  [[nodiscard]] bool wants_verdicts() const { return info_.has_value(); }

  /// A matrix where it lies, or else in `copy`, which needs room unless a.has_dense_rows().
  [[nodiscard]] second_look::Matrix input(int64_t index, T* copy) const {
    if (a.has_dense_rows()) return matrix_at(const_cast<T*>(a[index]), a.stride);
    a.read(index, 1, copy);
    return matrix_at(copy, a.n);
  }
  [[nodiscard]] second_look::Matrix output(int64_t index) const {
    return matrix_at(y[index], y.stride);
  }

  /// Unless verdicts are wanted, it throws for a singular matrix, and need not hear of the others.
  void record(int64_t index, second_look::Verdict verdict) const {
    if (wants_verdicts()) {
      (*info_)[index] = verdict.info;
      (*rcond_)[index] = static_cast<Real>(verdict.rcond);
    } else if (verdict.info != 0) {
      throw_singular(a.view.shape(), index, verdict.info);
    }
  }

  void record_as_regular(int64_t first, int64_t count, const Real* rconds) const {
    if (!wants_verdicts()) return;
    for (int64_t place = 0; place < count; ++place) {
      (*info_)[first + place] = 0;
      (*rcond_)[first + place] = rconds[place];
    }
  }

  /// For a batch with no entries. As in LAPACK, order 0 counts as perfectly conditioned.
  void record_all_as_empty() const {
    if (!wants_verdicts()) return;
    for (int64_t index = 0; index < a.batch.count(); ++index) {
      record(index, {0, 1});
    }
  }

  Matrices<const T> a;
  Matrices<T> y;

 private:
  template <class Value>
  struct OnePerMatrix {
    explicit OnePerMatrix(const MutableTensorView& own)
        : view(own), data(view.data<Value>()), batch(view.shape(), view.strides(), 0) {}
    Value& operator[](int64_t index) const { return data[batch[index]]; }

    MutableTensorView view;
    Value* data;
    BatchOffsets batch;
  };

  [[nodiscard]] second_look::Matrix matrix_at(T* data, int64_t stride) const {
    return {data, stride * kPartsOf<T>, static_cast<int>(a.n), kPartsOf<T>,
            std::is_same_v<Real, double>};
  }

  std::optional<OnePerMatrix<int32_t>> info_;
  std::optional<OnePerMatrix<Real>> rcond_;
};

/// da = -y^H grad y^H.
template <class T>
struct BackwardProblem {
  explicit BackwardProblem(Call& call)
      : da_view(call.output("da")), y(call.input("y")), grad(call.input("grad")), da(da_view) {}

  MutableTensorView da_view;
  Matrices<const T> y;
  Matrices<const T> grad;
  Matrices<T> da;
};

}  // namespace oarlock::inversion
