// The factorizations' operators and their gradients, as steps that any Methods can take.
#include <cmath>
#include <complex>
#include <optional>

#include "ops/factors/systems.h"
#include "ops/inverse/second_look/pool_team.h"

namespace oarlock::factors {
namespace {

using inversion::clear_where_zero;
using inversion::conjugate;
using inversion::share_batch;

template <class T>
class Steps {
 public:
  using Real = RealOf<T>;
  using Input = Matrices<const T>;

  Steps(Call& call, const Methods<T>& methods) : call_(call), methods_(methods) {}

  void solve() const {
    const MutableTensorView x = call_.output("x");
    take(methods_.solve, with_verdicts({input("a"), input("b"), Matrices<T>(x)}));
  }

  void cholesky() const {
    const MutableTensorView factor = call_.output("factor");
    take(methods_.cholesky, with_verdicts({.a = input("a"), .x = Matrices<T>(factor)}));
  }

  void find_determinants() const {
    const bool is_plain = call_.results.size() == 1;
    const Determinants to =
        is_plain
            ? determinants_at<T>(Form::kValue, row_major<T>("det"), nullptr)
            : determinants_at(Form::kLogarithm, row_major<T>("sign"), row_major<Real>("logabsdet"));
    take(methods_.solve, {.a = input("a"), .determinants = to});
  }

  /// db = a^-H grad, and da = -db x^H.
  void derive_solve() const {
    const MutableTensorView db = call_.output("db");
    take(methods_.solve, {input("a").adjoint(), input("grad"), Matrices<T>(db)});
    clear_where_zero(input("grad"), Matrices<T>(db));
    if (!call_.has("da")) return;
    const MutableTensorView da = call_.output("da");
    if (da.size() == 0) return;
    const TensorView solved = db;
    if (db.size() > 0) methods_.multiply(Input(solved), input("x").adjoint(), -1, Matrices<T>(da));
    clear_where_zero(input("grad"), Matrices<T>(da));
  }

  /// da = grad a^-H.
  void derive_logarithm() const {
    const MutableTensorView view = call_.output("da");
    if (view.size() == 0) return;
    const Matrices<T> da(view);
    invert_adjoints(da, {});
    for_each_gradient<Real>("grad_logabsdet", da, [&](int64_t index, Real grad) {
      change_entries(da, index, [=](T entry) { return entry * grad; });
    });
  }

  /// da = grad times the adjugate of a^H.
  void derive_determinant() const {
    const MutableTensorView view = call_.output("da");
    if (view.size() == 0) return;
    const Matrices<T> da(view);
    const Buffer<T> values(da.batch.count());
    const Buffer<Real> exponents(da.batch.count());
    invert_adjoints(da, determinants_at(Form::kScaled, values.data(), exponents.data()));
    for_each_gradient<T>("grad", da, [&](int64_t index, T grad) {
      const int shift = exponent_of(std::max(std::abs(std::real(grad)), std::abs(std::imag(grad))));
      const T factor = values[index] * times_power(grad, -shift);
      const auto exponent = static_cast<int64_t>(exponents[index]);
      const bool is_sound = scale(da, index, factor, exponent + shift) &&
                            !cofactors_may_underflow<Real>(static_cast<int>(da.n), exponent);
      // A NaN in the matrix or in its gradient leaves nothing to mend.
      if (!is_sound && factor - factor == T{}) {
        write_adjugate(da, index, grad);
      }
    });
  }

  /// da = L^-H P L^-1, where P is Hermitian, and its lower triangle is half of L^H grad's.
  void derive_cholesky() const {
    const MutableTensorView view = call_.output("da");
    if (view.size() == 0) return;
    const Matrices<T> da(view);
    const Input upper = input("factor").adjoint();
    const Tensor half_way(view.dtype(), view.shape());
    const TensorView product = view;
    const TensorView solved = half_way;
    copy_lower(input("grad"), half_way.data<T>());
    methods_.multiply(upper, Input(solved), 1, da);
    make_hermitian(da, 0.5);
    take(methods_.solve, {upper, Input(product), Matrices<T>(half_way)});
    take(methods_.solve, {upper, Input(solved).adjoint(), da});
    make_hermitian(da, 1);
    clear_where_zero(input("grad"), da);
  }

 private:
  static void take(void (*method)(const Systems<T>&), const Systems<T>& systems) {
    if (systems.start()) method(systems);
  }

  [[nodiscard]] Input input(const char* name) const { return Input(call_.input(name)); }

  template <class Value>
  [[nodiscard]] Value* row_major(const char* output) const {
    return call_.memory(call_.result(output), /*row_major=*/true).template data<Value>();
  }

  [[nodiscard]] Systems<T> with_verdicts(Systems<T> systems) const {
    if (call_.results.size() == 1) {
      systems.raising_op = call_.op.name;
    } else {
      systems.info = row_major<int32_t>("info");
    }
    return systems;
  }

  void invert_adjoints(const Matrices<T>& to, const Determinants& determinants) const {
    const Tensor identity(to.view.dtype(), {to.n, to.n});
    T* const entries = identity.data<T>();
    for (int64_t place = 0; place < to.entries(); ++place) {
      entries[place] = place % (to.n + 1) == 0 ? 1 : 0;
    }
    const auto identities = broadcast_to<TensorView>(identity, to.view.shape());
    take(methods_.solve, {input("a").adjoint(), Input(identities), to, nullptr, determinants});
  }

  /// Calls visit(index, grad) for each matrix whose gradient is not zero, and clears the others.
  template <class Grad, class Visit>
  void for_each_gradient(const char* name, const Matrices<T>& da, const Visit& visit) const {
    const TensorView& view = call_.input(name);
    const BatchOffsets places(view.shape(), view.strides(), 0);
    const Grad* const grads = view.data<Grad>();
    share_batch(places.count(), da.entries(), [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) {
        const Grad grad = grads[places[index]];
        grad == Grad{} ? da.fill(index, T{}) : visit(index, grad);
      }
    });
  }

  template <class Change>
  static void change_entries(const Matrices<T>& all, int64_t index, const Change& change) {
    T* row = all[index];
    for (int64_t done = 0; done < all.n; ++done, row += all.stride) {
      std::transform(row, row + all.n, row, change);
    }
  }

  static T times_power(T value, int64_t exponent) {
    const auto real = static_cast<Real>(shifted(std::real(value), exponent));
    if constexpr (kPartsOf<T> == 2) {
      return {real, static_cast<Real>(shifted(std::imag(value), exponent))};
    } else {
      return real;
    }
  }

  /// Multiplies by factor * 2^exponent. Returns whether the entries were finite before.
  static bool scale(const Matrices<T>& all, int64_t index, T factor, int64_t exponent) {
    constexpr int kRoom = std::numeric_limits<Real>::max_exponent / 2;
    const T whole = factor * static_cast<Real>(shifted(1, exponent));
    const Real size = std::abs(std::real(whole)) + std::abs(std::imag(whole));
    const bool fits = std::abs(exponent) < kRoom && std::isnormal(size);
    int flaws = 0;
    change_entries(all, index, [&](T entry) {
      flaws |= entry - entry != T{} ? 1 : 0;
      return fits ? entry * whole : times_power(entry * factor, exponent);
    });
    return flaws == 0;
  }

  void write_adjugate(const Matrices<T>& da, int64_t index, T grad) const {
    const Buffer<T> copy(da.entries());
    const Buffer<Line> lines(da.n);
    const Buffer<Wide> wides(second_look::count_wides(static_cast<int>(da.n), kPartsOf<T>));
    adjugate_wide(second_look::PoolTeam{1}, input("a").adjoint().matrix(index, copy.data()),
                  std::real(grad), std::imag(grad), da.matrix(index), lines.data(), wides.data());
  }

  /// The gradient for the zeros above a factor's diagonal may be anything.
  static void copy_lower(const Input& from, T* to) {
    const int64_t n = from.n;
    share_batch(from.batch.count(), n * n, [&](int64_t first, int64_t end) {
      from.read(first, end - first, to + first * n * n);
      for (T* own = to + first * n * n; own < to + end * n * n; own += n * n) {
        for (int64_t row = 0; row < n; ++row) {
          std::fill(own + row * n + row + 1, own + (row + 1) * n, T{});
        }
      }
    });
  }

  /// From the lower triangle, times a factor.
  static void make_hermitian(const Matrices<T>& all, Real factor) {
    share_batch(all.batch.count(), all.entries(), [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) {
        T* const own = all[index];
        for (int64_t row = 0; row < all.n; ++row) {
          T* const entries = own + row * all.stride;
          for (int64_t column = 0; column < row; ++column) {
            own[column * all.stride + row] = conjugate(entries[column] *= factor);
          }
          entries[row] = std::real(entries[row]) * factor;
        }
      }
    });
  }

  Call& call_;
  const Methods<T>& methods_;
};

}  // namespace

template <class T>
void run(Call& call, const Methods<T>& methods) {
  const Steps<T> steps(call, methods);
  const std::string_view op = call.op.name;
  if (op == "solve_backward") return steps.derive_solve();
  if (op == "det_backward") return steps.derive_determinant();
  if (op == "slogdet_backward") return steps.derive_logarithm();
  if (op == "cholesky_backward") return steps.derive_cholesky();
  if (op.starts_with("solve")) return steps.solve();
  op.starts_with("cholesky") ? steps.cholesky() : steps.find_determinants();
}

template void run(Call&, const Methods<float>&);
template void run(Call&, const Methods<double>&);
template void run(Call&, const Methods<std::complex<float>>&);
template void run(Call&, const Methods<std::complex<double>>&);

}  // namespace oarlock::factors
