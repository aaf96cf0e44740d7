// Factoring a batch, and giving each matrix its verdict. The inverse's kernels find the matrices
// that are singular or not finite.
#pragma once

#include "backends/gpu/factors/elimination.h"
#include "ops/factors/plain_methods.h"
#include "ops/factors/trust.h"

namespace oarlock::gpu::factoring {

using inversion::Batch;

/// The matrices are dense and row-major. What is null is not wanted.
template <class T>
struct Systems {
  int64_t count;
  int n;
  const T* a;
  /// The right-hand sides' columns.
  int columns = 0;
  const T* b = nullptr;
  /// The solutions, or Cholesky's factors.
  T* x = nullptr;
  int32_t* info = nullptr;
  AtomicWord* report = nullptr;
  factors::Determinants determinants{};
  /// Then `a` must have both triangles.
  bool is_hermitian = false;
};

/// What a matrix's elimination has shown.
struct Outcome {
  /// As second_look::find_singularity's, or the step at which Cholesky's method failed.
  int step;
  bool is_clean;
};

/// The parts of a Systems that do not depend on its type.
struct Endings {
  int64_t count;
  Batch a;
  Batch b;
  Batch x;
  int columns;
  bool is_hermitian;
  int32_t* info;
  AtomicWord* report;
  factors::Determinants determinants;
  Outcome* outcomes;
};

/// Takes the plain methods where the arithmetic was not sound.
inline void redo_unclean(const Call& call, const Endings& all) {
  auto* const flags = call.room<uint8_t>(all.count);
  call.for_each(all.count, [=] __device__(int64_t index) {
    const auto [step, is_clean] = all.outcomes[index];
    flags[index] = !is_clean && (step == 0 || (all.is_hermitian && step > 0)) ? 1 : 0;
  });
  const auto work = [=] __device__(const Team& team, int64_t index, second_look::Line* lines,
                                   second_look::Wide* wides) {
    const factors::System system{all.a[index], all.b[index], all.x[index], all.columns};
    if (all.is_hermitian) {
      const int failure = factors::factor_plainly(team, system.a, system.x, wides);
      int& step = all.outcomes[index].step;
      if (team.rank == 0) step = factors::earlier_step(step, failure);
    } else {
      const factors::Determinant found = factors::solve_wide(team, system, lines, wides);
      if (team.rank == 0) all.determinants.record(index, found);
    }
  };
  inversion::for_each_flagged(call, all.a, all.count, flags, work);
}

inline void record_failures(const Call& call, const Endings& all) {
  const int n = all.a.first.n;
  const auto work = [=] __device__(const Team& team, int64_t index) {
    const int step = all.outcomes[index].step;
    if (team.rank == 0 && all.info != nullptr) all.info[index] = step > 0 ? step : 0;
    if (step == 0) return;
    team.share(n, [&](Share rows) {
      for (const int row : rows) {
        for (int column = 0; column < (all.is_hermitian ? n : all.columns); ++column) {
          const double nan = second_look::not_a_number();
          factors::set_entry(all.x[index], row, column, nan, nan);
        }
      }
    });
    if (team.rank != 0) return;
    all.determinants.record_failure(index, step);
    if (step > 0 && all.report != nullptr) {
      atomicMin(all.report, static_cast<AtomicWord>(index) << inversion::kStepBits | step);
    }
  };
  inversion::for_each_team(call, n, all.count, work);
}

template <class T>
Workspace<T> load(const Call& call, const Systems<T>& all) {
  constexpr int kPack = 4;
  const int n = all.n;
  const int order = ceil_div(n, kPack) * kPack;
  const int width = order + ceil_div(all.columns, kPack) * kPack;
  const int64_t size = times(all.count, int64_t{order} * width);
  const Workspace<T> work{n, order, width, call.room<T>(size), call.room<uint8_t>(all.count * n)};
  call.for_each(size, [=] __device__(int64_t place) {
    const auto column = static_cast<int>(place % width);
    const auto row = static_cast<int>(place / width % order);
    const int64_t line = place / width / order * n + row;
    T entry{};
    if (row < n && column < n) entry = all.a[line * n + column];
    if (row < n && column >= order && column < order + all.columns) {
      entry = all.b[line * all.columns + column - order];
    }
    work.entries[place] = entry;
  });
  return work;
}

template <class T>
OARLOCK_DEVICE Outcome judge_hermitian(const Workspace<T>& work, int64_t index, int step) {
  for (int k = 0; k < work.n && step >= 0; ++k) {
    const RealOf<T> pivot = real_part(work.at(index, k, k));
    if (!(pivot > factors::Trust<RealOf<T>>::kLeastPivot) || pivot * 0x1p-500 > 1) {
      return {step, false};
    }
  }
  return {step, true};
}

template <class Real>
struct RowFindings {
  /// Of the matrix's entries.
  Real squares;
  /// Of U's entries. It is NaN if a solution is not finite.
  Real largest;
};

template <class T>
OARLOCK_DEVICE RowFindings<RealOf<T>> survey_row(const Systems<T>& all, const Workspace<T>& work,
                                                 int64_t index, int row) {
  RowFindings<RealOf<T>> found{};
  for (int column = 0; column < all.n; ++column) {
    const T entry = all.a[(index * all.n + row) * all.n + column];
    found.squares += real_part(entry * conjugate(entry));
  }
  for (int column = row; column < work.width; ++column) {
    const RealOf<T> size = size_of(work.at(index, row, column));
    found.largest = inversion::larger_sum(found.largest, column < all.n ? size : size * 0);
  }
  return found;
}

/// It records the determinant too.
template <class T>
OARLOCK_DEVICE Outcome judge(const Systems<T>& all, const Workspace<T>& work, int64_t index,
                             int step, const RowFindings<RealOf<T>>* rows) {
  using Real = RealOf<T>;
  Real squares = 0;
  Real least = size_of(work.at(index, 0, 0));
  Real largest = 0;
  factors::Determinant product;
  for (int k = 0; k < all.n; ++k) {
    const T pivot = work.at(index, k, k);
    const double sign = work.swaps[index * all.n + k] == 0 ? 1 : -1;
    squares += rows[k].squares;
    least = second_look::smaller(least, size_of(pivot));
    largest = inversion::larger_sum(largest, rows[k].largest);
    product.multiply(sign * real_part(pivot), sign * imaginary_part(pivot));
  }
  all.determinants.record(index, product);
  return {step, factors::Trust<Real>(all.n).is_clean(squares, least, largest)};
}

template <class T>
void store(const Call& call, const Systems<T>& all, const Workspace<T>& work) {
  const int n = all.n;
  const int columns = all.is_hermitian ? n : all.columns;
  call.for_each(all.count * n * columns, [=] __device__(int64_t place) {
    const auto column = static_cast<int>(place % columns);
    const auto row = static_cast<int>(place / columns % n);
    const int64_t index = place / columns / n;
    if (!all.is_hermitian) {
      all.x[place] = T{} - work.at(index, row, work.order + column);
      return;
    }
    const T root = from_parts<T>(std::sqrt(real_part(work.at(index, column, column))), 0);
    all.x[place] = row == column ? root : T{};
    if (row > column) all.x[place] = T{} - work.at(index, row, column) * root;
  });
}

/// The batch must have entries.
template <class T>
void run(const Call& call, const Systems<T>& all) {
  using Real = RealOf<T>;
  const int n = all.n;
  auto* const steps = call.room<int32_t>(all.count);
  auto* const rconds = call.room<Real>(all.count);
  auto* const rows = call.room<RowFindings<Real>>(all.count * n);
  auto* const outcomes = call.room<Outcome>(all.count);
  inversion::find_verdicts(call, all.a, all.count, n, steps, rconds);
  const Workspace<T> work = load(call, all);
  eliminate(call, work, all.count, all.is_hermitian);
  store(call, all, work);
  call.for_each(all.count * n, [=] __device__(int64_t row) {
    rows[row] = survey_row(all, work, row / n, static_cast<int>(row % n));
  });
  call.for_each(all.count, [=] __device__(int64_t index) {
    const int step = rconds[index] >= 0 ? steps[index] : second_look::kNotFinite;
    outcomes[index] = all.is_hermitian ? judge_hermitian(work, index, step)
                                       : judge(all, work, index, step, rows + index * n);
  });
  const Endings endings{all.count,
                        Batch(all.a, n, n),
                        Batch(all.b, n, all.columns),
                        Batch(all.x, n, all.is_hermitian ? n : all.columns),
                        all.columns,
                        all.is_hermitian,
                        all.info,
                        all.report,
                        all.determinants,
                        outcomes};
  redo_unclean(call, endings);
  record_failures(call, endings);
}

}  // namespace oarlock::gpu::factoring
