// The inverse's three operators: their arguments, their errors, and the choice of a kernel.
#include <string>

#include "backends/gpu/any_type.h"
#include "backends/gpu/inverse/backward.h"
#include "backends/gpu/inverse/blocked.h"
#include "backends/gpu/inverse/in_lanes.h"
#include "backends/gpu/inverse/in_shared.h"
#include "backends/gpu/inverse/in_threads.h"
#include "backends/gpu/inverse/second_look.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {
namespace inversion {
namespace {

const double* as_doubles(const Call& call, const AnyView& integers) {
  auto* const to = call.room<double>(integers.size());
  const void* const from = integers.handle();
  const DType dtype = integers.dtype();
  call.for_each(integers.size(), [=] __device__(int64_t place) {
    to[place] = load_integer_as<double>(from, dtype, place);
  });
  return to;
}

/// A call's matrices as arrays of T. Those that are not aligned as a Pair is go through scratch.
template <class T>
class Operands {
 public:
  /// The output must have entries.
  Operands(const Call& call, const char* output)
      : call_(call), output_(call.output(output)), result_(aligned_for(output_)) {}

  [[nodiscard]] int order() const { return static_cast<int>(output_.shape(-1)); }
  [[nodiscard]] int64_t count() const { return output_.size() / order() / order(); }
  [[nodiscard]] T* result() const { return result_; }

  [[nodiscard]] const T* input(const char* name) const {
    const AnyView view = call_.input(name);
    if constexpr (std::is_same_v<T, double>) {
      if (view.dtype() != kFloat64) return as_doubles(call_, view);
    }
    T* const aligned = aligned_for(view);
    copy_if_apart(aligned, view.handle());
    return aligned;
  }

  void deliver_result() const { copy_if_apart(output_.handle(), result_); }

 private:
  [[nodiscard]] T* aligned_for(const AnyView& view) const {
    return is_aligned(view.handle(), alignof(T)) ? static_cast<T*>(view.handle())
                                                 : call_.room<T>(view.size());
  }

  void copy_if_apart(void* to, const void* from) const {
    if (to != from) call_.copy(to, from, output_.size() * int64_t{sizeof(T)});
  }

  const Call& call_;
  AnyView output_;
  T* result_;
};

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
void invert(const Call& call, int32_t* info, RealOf<T>* rcond, AtomicWord* first_singular) {
  const Operands<T> operands(call, "y");
  const Problem<T> problem{operands.input("a"),
                           operands.result(),
                           operands.count(),
                           operands.order(),
                           call.room<uint8_t>(operands.count()),
                           info,
                           rcond,
                           first_singular};
  launch_for_order(call, problem);
  look_again_at_doubts(call, Review(problem));
  operands.deliver_result();
}

[[noreturn]] void throw_singular(const AnyView& a, AtomicWord report) {
  const auto step = static_cast<int>(report % (1U << kStepBits));
  if (a.rank() == 2) fail<SingularMatrixError>("the matrix is singular (pivot ", step, " is zero)");
  auto index = static_cast<int64_t>(report >> kStepBits);
  std::string place;
  for (int axis = a.rank() - 3; axis >= 0; --axis) {
    place.insert(0, (axis > 0 ? ", " : "") + std::to_string(index % a.shape(axis)));
    index /= a.shape(axis);
  }
  fail<SingularMatrixError>("the matrix at index ", a.rank() > 3 ? "(" + place + ")" : place,
                            " is singular (pivot ", step,
                            " is zero); inverse_ex returns the others");
}

template <class T>
void inverse(const Call& call) {
  if (call.output("y").size() == 0) return;
  auto* const first_singular = call.room<AtomicWord>(1);
  call.fill(first_singular, 0xff, sizeof(AtomicWord));
  invert<T>(call, nullptr, nullptr, first_singular);
  const AtomicWord report = call.download(first_singular);
  if (report != kNoneSingular) throw_singular(call.input("a"), report);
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
  const Operands<T> operands(call, "da");
  differentiate(call, BackwardProblem<T>{operands.input("y"), operands.input("grad"),
                                         operands.result(), operands.count(), operands.order()});
  operands.deliver_result();
}

template <class Body>
void add_kernels(extension::Definition definition, Body body) {
  definition.kernel<float, double, Pair<float>, Pair<double>>(kDeviceType, body);
}

}  // namespace
}  // namespace inversion

void add_inverse_kernels(extension::Library& library) {
  using namespace inversion;
  add_kernels(library.find("inverse"), []<class T>(const Call& call) { inverse<T>(call); });
  add_kernels(library.find("inverse_ex"), []<class T>(const Call& call) { inverse_ex<T>(call); });
  add_kernels(library.find("inverse_backward"),
              []<class T>(const Call& call) { inverse_backward<T>(call); });
}

}  // namespace oarlock::gpu
