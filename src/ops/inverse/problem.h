// Checked calls of the inverse and its gradient, as typed matrices.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "core/call.h"
#include "ops/inverse/matrices.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::inversion {

// A matrix of this order is 4 TiB, and its rows are still counted exactly by a float.
inline constexpr int64_t kMaxOrder = int64_t{1} << 20;

inline std::vector<DType> inexact_types() {
  return {kFloat32, kFloat64, kComplex64, kComplex128};
}

[[noreturn]] void throw_singular(std::string_view op, const Dims& shape, int64_t index, int step);

/// Calls visit(first, end) on threads, for parts of a batch whose matrices cost `entries` each.
void share_batch(int64_t count, int64_t entries,
                 const std::function<void(int64_t, int64_t)>& visit);

/// A matrix that a loss leaves out has a gradient of zero, even if the matrix gave NaN.
template <class T>
void clear_where_zero(const Matrices<const T>& grad, const Matrices<T>& gradient) {
  share_batch(grad.batch.count(), 4, [&](int64_t first, int64_t end) {
    const auto is_zero = [&](const T* own) {
      for (int64_t row = 0; row < grad.n; ++row) {
        for (int64_t column = 0; column < grad.columns; ++column) {
          if (own[row * grad.stride + column * grad.step] != T{}) return false;
        }
      }
      return true;
    };
    for (int64_t index = first; index < end; ++index) {
      if (is_zero(grad[index])) gradient.fill(index, T{});
    }
  });
}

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

  /// Unless verdicts are wanted, it throws for a singular matrix, and need not hear of the others.
  void record(int64_t index, second_look::Verdict verdict) const {
    if (wants_verdicts()) {
      (*info_)[index] = verdict.info;
      (*rcond_)[index] = static_cast<Real>(verdict.rcond);
    } else if (verdict.info != 0) {
      throw_singular("inverse", a.view.shape(), index, verdict.info);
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
