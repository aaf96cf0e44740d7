// LU with partial pivoting, or Cholesky's method as LU without it. A team takes a small matrix
// whole, and a large one a panel at a time, with the inverse's product between the panels.
#pragma once

#include "backends/gpu/inverse/operands.h"
#include "backends/gpu/inverse/teams.h"

namespace oarlock::gpu::factoring {

using inversion::size_of;
using inversion::Team;
using second_look::Share;

/// Each matrix, with its right-hand sides as more columns. It ends with minus L below the diagonal,
/// U on it and above, and minus the solutions.
template <class T>
struct Workspace {
  [[nodiscard]] OARLOCK_ANYWHERE T& at(int64_t index, int row, int column) const {
    return entries[(index * order + row) * width + column];
  }

  int n;
  /// n with padding, which is zeros up to a whole pack. The right-hand sides start there.
  int order;
  int width;
  T* entries;
  /// For each step, whether it swapped two rows.
  uint8_t* swaps;
};

/// For a pivot whose square is in a double's range.
template <class T>
OARLOCK_DEVICE T reciprocal_of(T pivot) {
  using Real = RealOf<T>;
  const double real = real_part(pivot);
  const double imaginary = imaginary_part(pivot);
  const double squares = real * real + imaginary * imaginary;
  return from_parts<T>(static_cast<Real>(kIsComplex<T> ? real / squares : 1 / real),
                       static_cast<Real>(-imaginary / squares));
}

/// The steps from `first` up to `end`, on one matrix.
template <class T>
struct Panel {
  /// Takes them on the panel's own columns, and on its own rows of the later ones.
  OARLOCK_DEVICE void factor(bool is_hermitian) const {
    for (int step = first; step < end; ++step) {
      const int below = work.n - step - 1;
      const int later = end - step - 1;
      if (!is_hermitian) swap_with_largest(step);
      const T pivot = at(step, step);
      const T factor = -reciprocal_of(is_hermitian ? from_parts<T>(real_part(pivot), 0) : pivot);
      team.share(below, [&](Share rows) {
        for (const int row : rows) {
          T& entry = at(step + 1 + row, step);
          // Rounding would let the two triangles drift apart.
          if (is_hermitian) at(step, step + 1 + row) = conjugate(entry);
          entry = entry * factor;
        }
      });
      team.share(below * later, [&](Share places) {
        for (const int place : places) {
          add_product(step + 1 + place / later, step, step + 1 + place % later);
        }
      });
    }
    if (is_hermitian) return;
    team.share(work.width - end, [&](Share columns) {
      for (const int column : columns) {
        for (int row = first + 1; row < end; ++row) {
          for (int step = first; step < row; ++step) {
            add_product(row, step, end + column);
          }
        }
      }
    });
  }

  /// Substitutes back through the panel's rows.
  OARLOCK_DEVICE void substitute() const {
    team.share(work.width - work.order, [&](Share columns) {
      for (const int side : columns) {
        const int column = work.order + side;
        for (int row = end - 1; row >= first; --row) {
          for (int step = end - 1; step > row; --step) {
            add_product(row, step, column);
          }
          at(row, column) = at(row, column) * -reciprocal_of(at(row, row));
        }
      }
    });
  }

  [[nodiscard]] OARLOCK_DEVICE T& at(int row, int column) const {
    return work.at(index, row, column);
  }

  OARLOCK_DEVICE void add_product(int row, int step, int column) const {
    at(row, column) = multiply_add(at(row, step), at(step, column), at(row, column));
  }

  OARLOCK_DEVICE void swap_with_largest(int step) const {
    int chosen = step;
    RealOf<T> most = size_of(at(step, step));
    for (int row = step + 1; row < work.n; ++row) {
      const RealOf<T> size = size_of(at(row, step));
      chosen = size > most ? row : chosen;
      most = size > most ? size : most;
    }
    if (team.rank == 0) work.swaps[index * work.n + step] = chosen == step ? 0 : 1;
    team.share(work.width - first, [&](Share columns) {
      for (const int column : columns) {
        const T displaced = at(step, first + column);
        at(step, first + column) = at(chosen, first + column);
        at(chosen, first + column) = displaced;
      }
    });
  }

  Team team;
  Workspace<T> work;
  int64_t index;
  int first;
  int end;
};

template <class T>
void eliminate(const Call& call, const Workspace<T>& work, int64_t count, bool is_hermitian) {
  constexpr int kMostWhole = 64;
  const int n = work.n;
  const int size = n <= kMostWhole ? n : 32;
  const auto block = [&](int row, int end_row, int column, int end_column) {
    return inversion::batch_at(&work.at(0, row, column), count, end_row - row, end_column - column,
                               work.width, int64_t{work.order} * work.width);
  };
  // The rows of the columns from `column` on gain those steps' products.
  const auto add_products = [&](int row, int end_row, int first, int end, int column) {
    inversion::multiply_any(
        call, block(row, end_row, first, end), block(first, end, column, work.width),
        {block(row, end_row, column, work.width), inversion::Outcome::kAddedSums});
  };
  for (int first = 0; first < n; first += size) {
    const int end = std::min(first + size, n);
    inversion::for_each_team(call, n, count, [=] __device__(const Team& team, int64_t index) {
      Panel<T>{team, work, index, first, end}.factor(is_hermitian);
    });
    if (end < n) add_products(end, n, first, end, end);
  }
  for (int first = (n - 1) / size * size; first >= 0 && work.width > work.order; first -= size) {
    const int end = std::min(first + size, n);
    inversion::for_each_team(call, n, count, [=] __device__(const Team& team, int64_t index) {
      Panel<T>{team, work, index, first, end}.substitute();
    });
    if (first > 0) add_products(0, first, first, std::min(first + size, work.order), work.order);
  }
}

}  // namespace oarlock::gpu::factoring
