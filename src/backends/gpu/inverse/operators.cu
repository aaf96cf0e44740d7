// The inverse's three operators: their arguments, their errors, and the choice of a kernel.
#include <string>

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

template <class Signed>
OARLOCK_DEVICE double read_integer(const void* from, int64_t place, bool is_signed) {
  const Signed value = static_cast<const Signed*>(from)[place];
  return is_signed ? static_cast<double>(value)
                   : static_cast<double>(static_cast<std::make_unsigned_t<Signed>>(value));
}

__global__ void widen_integers(const void* from, DType type, double* to, int64_t count) {
  const bool is_signed = type.kind == DType::Kind::kInt;
  for (const int64_t place : items_of_thread(count)) {
    const double value = type.bits == 8    ? read_integer<int8_t>(from, place, is_signed)
                         : type.bits == 16 ? read_integer<int16_t>(from, place, is_signed)
                         : type.bits == 32 ? read_integer<int32_t>(from, place, is_signed)
                                           : read_integer<int64_t>(from, place, is_signed);
    // Any byte but 0 is true.
    to[place] = type.kind == DType::Kind::kBool ? smaller(value, 1.0) : value;
  }
}

template <class T>
__global__ void record_as_empty(int32_t* info, T* rcond, int64_t count) {
  for (const int64_t index : items_of_thread(count)) {
    info[index] = 0;
    rcond[index] = 1;
  }
}

/// A call's matrices as arrays of T. Those that are not aligned as a Pair is go through scratch.
template <class T>
class Operands {
 public:
  /// The output must have entries.
  Operands(const Call& call, const Queue& queue, const char* output)
      : call_(call), queue_(queue), output_(call.output(output)), result_(aligned_for(output_)) {}

  [[nodiscard]] int order() const { return static_cast<int>(output_.shape(-1)); }
  [[nodiscard]] int64_t count() const { return output_.size() / order() / order(); }
  [[nodiscard]] T* result() const { return result_; }

  [[nodiscard]] const T* input(const char* name) const {
    const AnyView view = call_.input(name);
    if constexpr (std::is_same_v<T, double>) {
      if (view.dtype() != kFloat64) {
        auto* const widened = scratch<double>(call_, view.size());
        queue_.launch(widen_integers, threads_for(view.size()), view.handle(), view.dtype(),
                      widened, view.size());
        return widened;
      }
    }
    T* const aligned = aligned_for(view);
    copy_if_apart(aligned, view.handle());
    return aligned;
  }

  void deliver_result() const { copy_if_apart(output_.handle(), result_); }

 private:
  [[nodiscard]] T* aligned_for(const AnyView& view) const {
    return is_aligned(view.handle(), alignof(T)) ? static_cast<T*>(view.handle())
                                                 : scratch<T>(call_, view.size());
  }

  void copy_if_apart(void* to, const void* from) const {
    if (to != from) queue_.copy(to, from, output_.size() * int64_t{sizeof(T)});
  }

  const Call& call_;
  const Queue& queue_;
  AnyView output_;
  T* result_;
};

/// The choice ignores the batch, so a matrix has the same bits in any.
template <class T>
void launch_for_order(const Call& call, const Queue& queue, const Problem<T>& problem) {
  const int n = problem.n;
  if (n == 1) return launch_in_threads<1>(queue, problem);
  if (n == 2) return launch_in_threads<2>(queue, problem);
  if (n == 3) return launch_in_threads<3>(queue, problem);
  if (n == 4) return launch_in_threads<4>(queue, problem);
  if (n <= 8) return launch_in_lanes<8>(queue, problem);
  if (n <= 16) return launch_in_lanes<16>(queue, problem);
  if (n <= 32) return launch_in_lanes<32>(queue, problem);
  if (fits_in_shared<T>(queue.chip(), n)) return launch_in_shared(queue, problem);
  BlockedInverse<T>(call, queue, problem).run();
}

template <class T>
void invert(const Call& call, const Queue& queue, int32_t* info, RealOf<T>* rcond,
            AtomicWord* first_singular) {
  const Operands<T> operands(call, queue, "y");
  const Problem<T> problem{operands.input("a"),
                           operands.result(),
                           operands.count(),
                           operands.order(),
                           scratch<uint8_t>(call, operands.count()),
                           info,
                           rcond,
                           first_singular};
  launch_for_order(call, queue, problem);
  look_again_at_doubts(call, queue, Review(problem));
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
  const Queue queue(call);
  auto* const first_singular = scratch<AtomicWord>(call, 1);
  queue.fill(first_singular, 0xff, sizeof(AtomicWord));
  invert<T>(call, queue, nullptr, nullptr, first_singular);
  const AtomicWord report = queue.download(first_singular);
  if (report != kNoneSingular) throw_singular(call.input("a"), report);
}

template <class T>
void inverse_ex(const Call& call) {
  const Queue queue(call);
  const auto info = call.output<int32_t>("info");
  RealOf<T>* const rcond = call.output<RealOf<T>>("rcond").data();
  if (call.output("y").size() > 0) return invert<T>(call, queue, info.data(), rcond, nullptr);
  queue.launch(record_as_empty<RealOf<T>>, threads_for(info.size()), info.data(), rcond,
               info.size());
}

template <class T>
void inverse_backward(const Call& call) {
  if (call.output("da").size() == 0) return;
  const Queue queue(call);
  const Operands<T> operands(call, queue, "da");
  differentiate(call, queue,
                BackwardProblem<T>{operands.input("y"), operands.input("grad"), operands.result(),
                                   operands.count(), operands.order()});
  operands.deliver_result();
}

template <class T>
void add_kernels(extension::Library& library, DType dtype) {
  library.find("inverse").kernel(kDeviceType, dtype, inverse<T>);
  library.find("inverse_ex").kernel(kDeviceType, dtype, inverse_ex<T>);
  library.find("inverse_backward").kernel(kDeviceType, dtype, inverse_backward<T>);
}

}  // namespace
}  // namespace inversion

void add_inverse_kernels(extension::Library& library) {
  inversion::add_kernels<float>(library, kFloat32);
  inversion::add_kernels<double>(library, kFloat64);
  inversion::add_kernels<inversion::Pair<float>>(library, kComplex64);
  inversion::add_kernels<inversion::Pair<double>>(library, kComplex128);
}

}  // namespace oarlock::gpu
