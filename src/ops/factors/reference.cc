// The factorizations by the plain methods, which other kernels use only when in doubt.
#include "ops/factors/systems.h"
#include "ops/inverse/second_look/pool_team.h"

namespace oarlock::factors {
namespace {

constexpr second_look::PoolTeam kAlone{1};

template <class T>
void solve_all(const Systems<T>& systems) {
  const SystemReader<T> reader(systems);
  const Buffer<Line> lines(systems.order());
  const Buffer<Wide> wides(second_look::count_wides(systems.order(), kPartsOf<T>));
  for (int64_t index = 0; index < systems.count(); ++index) {
    const System system = reader[index];
    const int step = second_look::find_singularity(kAlone, system.a, lines.data(), wides.data());
    if (step != 0) {
      systems.record_failure(index, step);
    } else {
      systems.determinants.record(index, solve_wide(kAlone, system, lines.data(), wides.data()));
    }
  }
}

template <class T>
void factor_all(const Systems<T>& systems) {
  const SystemReader<T> reader(systems);
  const Buffer<Line> lines(systems.order());
  const Buffer<Wide> wides(second_look::count_wides(systems.order(), kPartsOf<T>));
  const Buffer<T> copy(systems.a.entries());
  const Matrix whole = systems.a.matrix_at(copy.data(), systems.a.n);
  for (int64_t index = 0; index < systems.count(); ++index) {
    const System system = reader[index];
    fill_hermitian(kAlone, system.a, whole);
    int step = second_look::find_singularity(kAlone, whole, lines.data(), wides.data());
    if (step >= 0) step = earlier_step(step, factor_plainly(kAlone, whole, system.x, wides.data()));
    if (step != 0) systems.record_failure(index, step);
  }
}

template <class T>
void multiply_all(const Matrices<const T>& left, const Matrices<const T>& right, double sign,
                  const Matrices<T>& to) {
  const Buffer<T> one(left.entries());
  const Buffer<T> other(right.entries());
  for (int64_t index = 0; index < to.batch.count(); ++index) {
    left.read(index, 1, one.data());
    right.read(index, 1, other.data());
    for (int64_t row = 0; row < to.n; ++row) {
      for (int64_t column = 0; column < to.n; ++column) {
        T sum = 0;
        for (int64_t k = 0; k < left.columns; ++k) {
          sum += one[row * left.columns + k] * other[k * to.n + column];
        }
        to[index][row * to.stride + column] = sign < 0 ? -sum : sum;
      }
    }
  }
}

}  // namespace

void reference(Call& call) {
  visit_inexact(call.dtype, [&]<class T>(T) {
    run<T>(call, {solve_all<T>, factor_all<T>, multiply_all<T>});
  });
}

}  // namespace oarlock::factors
