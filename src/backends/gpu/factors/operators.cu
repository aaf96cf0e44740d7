// The factorizations' operators. Their gradients are solutions, with plain steps around them.
#include "backends/gpu/factors/systems.h"

namespace oarlock::gpu {
namespace factoring {
namespace {

using inversion::aligned_input;
using inversion::Output;

int order_of(const Call& call, const char* input) {
  return static_cast<int>(call.input(input).shape(-2));
}

/// Fills `to` with entry_at(index, row, column).
template <class T, class EntryAt>
T* fill_matrices(const Call& call, T* to, int64_t count, int n, const EntryAt& entry_at) {
  call.for_each(count * n * n, [=] __device__(int64_t place) {
    to[place] =
        entry_at(place / n / n, static_cast<int>(place / n % n), static_cast<int>(place % n));
  });
  return to;
}

template <class T>
T* new_matrices(const Call& call, int64_t count, int n) {
  return call.room<T>(times(count, int64_t{n} * n));
}

template <class T>
const T* adjoints_of(const Call& call, const T* a, int64_t count, int n) {
  return fill_matrices(call, new_matrices<T>(call, count, n), count, n,
                       [=] __device__(int64_t index, int row, int column) {
                         return conjugate(a[(index * n + column) * n + row]);
                       });
}

/// From the lower triangles, times a factor.
template <class T>
T* fill_hermitian(const Call& call, T* to, const T* a, int64_t count, int n, RealOf<T> factor) {
  return fill_matrices(call, to, count, n, [=] __device__(int64_t index, int row, int column) {
    const T entry = a[index * n * n + int64_t{larger(row, column)} * n + smaller(row, column)];
    const RealOf<T> imaginary = row == column ? 0 : imaginary_part(entry) * factor;
    return from_parts<T>(real_part(entry) * factor, row < column ? -imaginary : imaginary);
  });
}

/// For solve or cholesky, or its _ex form.
template <class T>
void factor(const Call& call, const char* op, bool is_hermitian, bool has_verdicts) {
  const Output<T> x(call, is_hermitian ? "factor" : "x");
  const int n = x.order();
  int32_t* const info = has_verdicts ? call.output<int32_t>("info").data() : nullptr;
  if (call.input("a").size() == 0) {
    if (has_verdicts) call.fill(info, 0, call.output("info").size() * int64_t{sizeof(int32_t)});
    return;
  }
  Systems<T> all{.count = call.input("a").size() / n / n,
                 .n = n,
                 .a = aligned_input<T>(call, "a"),
                 .x = x.data(),
                 .info = info,
                 .report = has_verdicts ? nullptr : inversion::new_report(call),
                 .is_hermitian = is_hermitian};
  if (is_hermitian) {
    all.a = fill_hermitian(call, new_matrices<T>(call, all.count, n), all.a, all.count, n, 1);
  } else {
    all.columns = static_cast<int>(call.input("b").shape(-1));
    all.b = aligned_input<T>(call, "b");
  }
  run(call, all);
  x.deliver();
  if (!has_verdicts) inversion::throw_if_failed(call, op, all.report);
}

template <class T>
factors::Determinants determinants_at(factors::Form form, void* values, void* scales) {
  return {form, values, scales, kIsComplex<T> ? 2 : 1, std::is_same_v<RealOf<T>, double>};
}

void record_ones(const Call& call, int64_t count, const factors::Determinants& to) {
  call.for_each(count, [=] __device__(int64_t index) { to.record(index, {}); });
}

template <class T>
void find_determinants(const Call& call, const char* first, const char* second) {
  const AnyView values = call.output(first);
  const auto to = second == nullptr
                      ? determinants_at<T>(factors::Form::kValue, values.handle(), nullptr)
                      : determinants_at<T>(factors::Form::kLogarithm, values.handle(),
                                           call.output(second).handle());
  if (call.input("a").size() == 0) return record_ones(call, values.size(), to);
  run<T>(call, {.count = values.size(),
                .n = order_of(call, "a"),
                .a = aligned_input<T>(call, "a"),
                .determinants = to});
}

/// db = a^-H grad, and da = -db x^H.
template <class T>
void derive_solve(const Call& call) {
  if (call.input("a").size() == 0) return;
  const int n = order_of(call, "a");
  const int64_t count = call.input("a").size() / n / n;
  const auto k = static_cast<int>(call.input("x").shape(-1));
  const int64_t size = int64_t{n} * k;
  const T* const grad = aligned_input<T>(call, "grad");
  const Output<T> db(call, "db");
  T* const solved = db.data();
  run<T>(call,
         {count, n, adjoints_of(call, aligned_input<T>(call, "a"), count, n), k, grad, solved});
  inversion::clear_where_zero(call, count, grad, size, solved, size);
  db.deliver();
  const Output<T> da(call, "da");
  const T* const x = aligned_input<T>(call, "x");
  fill_matrices(call, da.data(), count, n, [=] __device__(int64_t index, int row, int column) {
    T sum{};
    for (int side = 0; side < k; ++side) {
      sum = multiply_add(-solved[(index * n + row) * k + side],
                         conjugate(x[(index * n + column) * k + side]), sum);
    }
    return sum;
  });
  inversion::clear_where_zero(call, count, grad, size, da.data(), int64_t{n} * n);
  da.deliver();
}

/// Writes a^-H, and returns a^H.
template <class T>
const T* invert_adjoints(const Call& call, const Output<T>& to,
                         factors::Determinants determinants) {
  const int n = to.order();
  const T* const adjoints = adjoints_of(call, aligned_input<T>(call, "a"), to.count(), n);
  const T* const identities = fill_matrices(call, new_matrices<T>(call, to.count(), n), to.count(),
                                            n, [] __device__(int64_t, int row, int column) {
                                              return from_parts<T>(row == column ? 1 : 0, 0);
                                            });
  run<T>(call, {to.count(), n, adjoints, n, identities, to.data(), nullptr, nullptr, determinants});
  return adjoints;
}

template <class T>
void derive_logarithm(const Call& call) {
  if (call.output("da").size() == 0) return;
  const Output<T> da(call, "da");
  invert_adjoints(call, da, {});
  const RealOf<T>* const grad = call.input<RealOf<T>>("grad_logabsdet").data();
  T* const entries = da.data();
  const int64_t size = int64_t{da.order()} * da.order();
  call.for_each(da.count() * size, [=] __device__(int64_t place) {
    const RealOf<T> own = grad[place / size];
    entries[place] = own == 0 ? T{} : entries[place] * from_parts<T>(own, 0);
  });
  da.deliver();
}

template <class T>
OARLOCK_DEVICE T times_power(T value, int64_t exponent) {
  return from_parts<T>(static_cast<RealOf<T>>(factors::shifted(real_part(value), exponent)),
                       static_cast<RealOf<T>>(factors::shifted(imaginary_part(value), exponent)));
}

void mend_adjugates(const Call& call, int64_t count, Batch a, Batch grad, Batch da,
                    const uint8_t* flaws) {
  const auto work = [=] __device__(const Team& team, int64_t index, second_look::Line* lines,
                                   second_look::Wide* wides) {
    factors::adjugate_wide(team, a[index], grad[index].get(0, 0, 0),
                           factors::imaginary_at(grad[index], 0, 0), da[index], lines, wides);
  };
  inversion::for_each_flagged(call, a, count, flaws, work);
}

template <class T>
void derive_determinant(const Call& call) {
  using Real = RealOf<T>;
  if (call.output("da").size() == 0) return;
  const Output<T> da(call, "da");
  const int n = da.order();
  T* const values = call.room<T>(da.count());
  Real* const exponents = call.room<Real>(da.count());
  const T* const adjoints =
      invert_adjoints(call, da, determinants_at<T>(factors::Form::kScaled, values, exponents));
  const T* const grad = aligned_input<T>(call, "grad");
  T* const entries = da.data();
  auto* const flaws = call.room<uint8_t>(da.count());
  call.fill(flaws, 0, da.count());
  call.for_each(da.count() * n, [=] __device__(int64_t row) {
    const int64_t index = row / n;
    const bool is_left_out = size_of(grad[index]) == 0;
    const int shift = factors::exponent_of(
        larger(std::fabs(real_part(grad[index])), std::fabs(imaginary_part(grad[index]))));
    const T factor = values[index] * times_power(grad[index], -shift);
    const auto exponent = static_cast<int64_t>(exponents[index]);
    bool is_sound = !factors::cofactors_may_underflow<Real>(n, exponent);
    for (T* entry = entries + row * n; entry < entries + (row + 1) * n; ++entry) {
      is_sound = is_sound && size_of(*entry - *entry) == 0;
      *entry = is_left_out ? T{} : times_power(*entry * factor, exponent + shift);
    }
    if (!is_sound && !is_left_out && size_of(factor - factor) == 0) flaws[index] = 1;
  });
  mend_adjugates(call, da.count(), Batch(adjoints, n, n), Batch(grad, 1, 1), Batch(entries, n, n),
                 flaws);
  da.deliver();
}

/// da = L^-H P L^-1, where P is Hermitian, and its lower triangle is half of L^H grad's.
template <class T>
void derive_cholesky(const Call& call) {
  if (call.output("da").size() == 0) return;
  const Output<T> da(call, "da");
  const int n = da.order();
  const int64_t count = da.count();
  const T* const upper = adjoints_of(call, aligned_input<T>(call, "factor"), count, n);
  const T* const grad = aligned_input<T>(call, "grad");
  T* const work = new_matrices<T>(call, count, n);
  fill_matrices(call, work, count, n, [=] __device__(int64_t index, int row, int column) {
    T sum{};
    for (int k = row; k < n && column <= row; ++k) {
      sum = multiply_add(upper[(index * n + row) * n + k], grad[(index * n + k) * n + column], sum);
    }
    return sum;
  });
  run<T>(call, {count, n, upper, n, fill_hermitian(call, da.data(), work, count, n, 0.5), work});
  run<T>(call, {count, n, upper, n, adjoints_of(call, work, count, n), work});
  fill_hermitian(call, da.data(), work, count, n, 1);
  inversion::clear_where_zero(call, count, grad, int64_t{n} * n, da.data(), int64_t{n} * n);
  da.deliver();
}

}  // namespace
}  // namespace factoring

void add_factor_kernels(extension::Library& library) {
  using namespace factoring;
  const auto add = [&](const char* op, auto body) {
    inversion::add_kernels(library.find(op), body);
  };
  add("solve", []<class T>(const Call& call) { factor<T>(call, "solve", false, false); });
  add("solve_ex", []<class T>(const Call& call) { factor<T>(call, "solve", false, true); });
  add("solve_backward", []<class T>(const Call& call) { derive_solve<T>(call); });
  add("det", []<class T>(const Call& call) { find_determinants<T>(call, "det", nullptr); });
  add("det_backward", []<class T>(const Call& call) { derive_determinant<T>(call); });
  add("slogdet",
      []<class T>(const Call& call) { find_determinants<T>(call, "sign", "logabsdet"); });
  add("slogdet_backward", []<class T>(const Call& call) { derive_logarithm<T>(call); });
  add("cholesky", []<class T>(const Call& call) { factor<T>(call, "cholesky", true, false); });
  add("cholesky_ex", []<class T>(const Call& call) { factor<T>(call, "cholesky", true, true); });
  add("cholesky_backward", []<class T>(const Call& call) { derive_cholesky<T>(call); });
}

}  // namespace oarlock::gpu
