// A batch of matrices to factor, and where the results go.
#pragma once

#include <limits>
#include <optional>
#include <string_view>

#include "base/memory.h"
#include "ops/factors/plain_methods.h"
#include "ops/inverse/problem.h"

namespace oarlock::factors {

using inversion::Matrices;

/// The views behind it must outlive it.
template <class T>
struct Systems {
  [[nodiscard]] int order() const { return static_cast<int>(a.n); }
  [[nodiscard]] int64_t count() const { return a.batch.count(); }
  [[nodiscard]] int columns() const { return b ? static_cast<int>(b->columns) : 0; }

  /// For a step that find_singularity gave, or one at which Cholesky's method failed.
  void record_failure(int64_t index, int step) const {
    if (step > 0 && !raising_op.empty()) {
      inversion::throw_singular(raising_op, a.view.shape(), index, step);
    }
    constexpr RealOf<T> kNan = std::numeric_limits<RealOf<T>>::quiet_NaN();
    if (x) x->fill(index, T{kNan} * T{kNan});
    if (info != nullptr) info[index] = std::max(step, 0);
    determinants.record_failure(index, step);
  }

  /// Every `info` starts as 0. Returns whether there is more to do.
  [[nodiscard]] bool start() const {
    if (info != nullptr) std::fill_n(info, count(), 0);
    if (a.n > 0) return count() > 0;
    for (int64_t index = 0; determinants.values != nullptr && index < count(); ++index) {
      determinants.record(index, {});
    }
    return false;
  }

  Matrices<const T> a;
  std::optional<Matrices<const T>> b{};
  /// The solutions, or Cholesky's factors.
  std::optional<Matrices<T>> x{};
  int32_t* info = nullptr;
  Determinants determinants{};
  /// If it has a name, a failure is its error.
  std::string_view raising_op{};
};

template <class T>
Determinants determinants_at(Form form, T* values, RealOf<T>* scales) {
  return {form, values, scales, kPartsOf<T>, std::is_same_v<RealOf<T>, double>};
}

/// Gives one of the systems at a time, with a copy of what the caller's memory will not do for.
template <class T>
class SystemReader {
 public:
  explicit SystemReader(const Systems<T>& systems)
      : systems_(systems),
        a_(systems.a.has_dense_rows() ? 0 : systems.a.entries()),
        b_(!systems.b || systems.b->has_dense_rows() ? 0 : systems.b->entries()) {}

  [[nodiscard]] System operator[](int64_t index) const {
    const Matrix a = systems_.a.matrix(index, a_.data());
    return {a, systems_.b ? systems_.b->matrix(index, b_.data()) : a,
            systems_.x ? systems_.x->matrix(index) : a, systems_.columns()};
  }

 private:
  const Systems<T>& systems_;
  Buffer<T> a_;
  Buffer<T> b_;
};

/// What a back end on the CPU brings. The operators and their gradients are made of these.
template <class T>
struct Methods {
  /// By LU, for the solutions, the determinants, or both.
  void (*solve)(const Systems<T>&);
  void (*cholesky)(const Systems<T>&);
  /// to = sign * left * right, which is square.
  void (*multiply)(const Matrices<const T>& left, const Matrices<const T>& right, double sign,
                   const Matrices<T>& to);
};

/// Runs any of the factorizations' operators, forward or backward.
template <class T>
void run(Call& call, const Methods<T>& methods);

void reference(Call& call);

}  // namespace oarlock::factors
