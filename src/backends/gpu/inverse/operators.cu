// The inverse's three operators: their arguments, their errors, and the choice of a kernel.
#include <string>
#include <string_view>

#include "backends/gpu/any_type.h"
#include "backends/gpu/inverse/backward.h"
#include "backends/gpu/inverse/blocked.h"
#include "backends/gpu/inverse/in_lanes.h"
#include "backends/gpu/inverse/in_shared.h"
#include "backends/gpu/inverse/in_threads.h"
#include "backends/gpu/inverse/operands.h"
#include "backends/gpu/inverse/second_look.h"

namespace oarlock::gpu {
namespace inversion {
namespace {

/// The choice ignores the batch, so a matrix has the same bits in any.
template <class T>
void launch_for_order(const Call& call, const Problem<T>& problem) {
  const int n = problem.n;
  if (n == 1) return launch_in_threads<1>(call, problem);
  if (n == 2) return launch_in_threads<2>(call, problem);
  if (n == 3) return launch_in_threads<3>(call, problem);
  if (n == 4) return launch_in_threads<4>(call, problem);
  if (n <= 8) return launch_in_lanes<8>(call, problem);
  if (n <= 16) return launch_in_lanes<16>(call, problem);
  if (n <= 32) return launch_in_lanes<32>(call, problem);
  if (fits_in_shared<T>(call.chip(), n)) return launch_in_shared(call, problem);
  BlockedInverse<T>(call, problem).run();
}

template <class T>
void invert(const Call& call, Problem<T> problem) {
  problem.doubts = call.room<uint8_t>(problem.count);
  launch_for_order(call, problem);
  look_again_at_doubts(call, Review(problem));
}

template <class T>
void invert(const Call& call, int32_t* info, RealOf<T>* rcond, AtomicWord* report) {
  const Output<T> y(call, "y");
  invert<T>(call, {aligned_input<T>(call, "a"), y.data(), y.count(), y.order(), nullptr, info,
                   rcond, report});
  y.deliver();
}

template <class T>
void inverse(const Call& call) {
  if (call.output("y").size() == 0) return;
  AtomicWord* const report = new_report(call);
  invert<T>(call, nullptr, nullptr, report);
  throw_if_failed(call, "inverse", report);
}

template <class T>
void inverse_ex(const Call& call) {
  int32_t* const info = call.output<int32_t>("info").data();
  RealOf<T>* const rcond = call.output<RealOf<T>>("rcond").data();
  if (call.output("y").size() > 0) return invert<T>(call, info, rcond, nullptr);
  call.for_each(call.output("info").size(), [=] __device__(int64_t index) {
    info[index] = 0;
    rcond[index] = 1;
  });
}

template <class T>
void inverse_backward(const Call& call) {
  if (call.output("da").size() == 0) return;
  const Output<T> da(call, "da");
  const T* const grad = aligned_input<T>(call, "grad");
  differentiate(call, BackwardProblem<T>{aligned_input<T>(call, "y"), grad, da.data(), da.count(),
                                         da.order()});
  const int64_t size = int64_t{da.order()} * da.order();
  clear_where_zero(call, da.count(), grad, size, da.data(), size);
  da.deliver();
}

template <class Visit>
void for_calls_type(const Call& call, const Visit& visit) {
  extension::dispatch<float, double, Pair<float>, Pair<double>>(call.dtype(), visit);
}

}  // namespace

const double* as_doubles(const Call& call, const AnyView& integers) {
  auto* const to = call.room<double>(integers.size());
  const void* const from = integers.handle();
  const DType dtype = integers.dtype();
  call.for_each(integers.size(), [=] __device__(int64_t place) {
    to[place] = load_integer_as<double>(from, dtype, place);
  });
  return to;
}

void find_verdicts(const Call& call, const void* a, int64_t count, int n, int32_t* info,
                   void* rcond) {
  for_calls_type(call, [&]<class T>() {
    invert<T>(call, {static_cast<const T*>(a), call.room<T>(times(count, int64_t{n} * n)), count, n,
                     nullptr, info, static_cast<RealOf<T>*>(rcond), nullptr});
  });
}

void multiply_any(const Call& call, const Matrix& left, const Matrix& right,
                  const Destination& to) {
  for_calls_type(call, [&]<class T>() { multiply<T>(call, left, right, to); });
}

AtomicWord* new_report(const Call& call) {
  auto* const report = call.room<AtomicWord>(1);
  call.fill(report, 0xff, sizeof(AtomicWord));
  return report;
}

void throw_if_failed(const Call& call, const char* op, const AtomicWord* report) {
  const AtomicWord first = call.download(report);
  if (first == kNoneSingular) return;
  const std::string step = std::to_string(first % (1U << kStepBits));
  const std::string verdict = std::string_view(op) == "cholesky"
                                  ? "is not positive definite (pivot " + step + " is not positive)"
                                  : "is singular (pivot " + step + " is zero)";
  const AnyView a = call.input("a");
  if (a.rank() == 2) fail<SingularMatrixError>("the matrix ", verdict);
  auto index = static_cast<int64_t>(first >> kStepBits);
  std::string place;
  for (int axis = a.rank() - 3; axis >= 0; --axis) {
    place.insert(0, (axis > 0 ? ", " : "") + std::to_string(index % a.shape(axis)));
    index /= a.shape(axis);
  }
  fail<SingularMatrixError>("the matrix at index ", a.rank() > 3 ? "(" + place + ")" : place, " ",
                            verdict, "; ", op, "_ex returns the others");
}

}  // namespace inversion

void add_inverse_kernels(extension::Library& library) {
  using namespace inversion;
  add_kernels(library.find("inverse"), []<class T>(const Call& call) { inverse<T>(call); });
  add_kernels(library.find("inverse_ex"), []<class T>(const Call& call) { inverse_ex<T>(call); });
  add_kernels(library.find("inverse_backward"),
              []<class T>(const Call& call) { inverse_backward<T>(call); });
}

}  // namespace oarlock::gpu
