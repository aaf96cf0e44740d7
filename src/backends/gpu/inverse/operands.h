// What the inverse's operators share with the factorizations'.
#pragma once

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/problem.h"
#include "backends/gpu/inverse/product.h"
#include "oarlock/extension.h"

namespace oarlock::gpu::inversion {

const double* as_doubles(const Call& call, const AnyView& integers);

/// The arrays of T that kernels use. One that is not aligned as a Pair is goes through scratch.
template <class T>
T* aligned_for(const Call& call, const AnyView& view) {
  return is_aligned(view.handle(), alignof(T)) ? static_cast<T*>(view.handle())
                                               : call.room<T>(view.size());
}

template <class T>
const T* aligned_input(const Call& call, const char* name) {
  const AnyView view = call.input(name);
  if constexpr (std::is_same_v<T, double>) {
    if (view.dtype() != kFloat64) return as_doubles(call, view);
  }
  T* const aligned = aligned_for<T>(call, view);
  if (aligned != view.handle()) call.copy(aligned, view.handle(), view.size() * int64_t{sizeof(T)});
  return aligned;
}

/// An output of matrices.
template <class T>
class Output {
 public:
  Output(const Call& call, const char* name)
      : call_(call), view_(call.output(name)), data_(aligned_for<T>(call, view_)) {}

  [[nodiscard]] int order() const { return static_cast<int>(view_.shape(-2)); }
  /// The output must have entries.
  [[nodiscard]] int64_t count() const { return view_.size() / order() / view_.shape(-1); }
  [[nodiscard]] T* data() const { return data_; }

  void deliver() const {
    if (data_ != view_.handle())
      call_.copy(view_.handle(), data_, view_.size() * int64_t{sizeof(T)});
  }

 private:
  const Call& call_;
  AnyView view_;
  T* data_;
};

/// inverse_ex's info and rcond, for matrices of the call's type.
void find_verdicts(const Call& call, const void* a, int64_t count, int n, int32_t* info,
                   void* rcond);

/// `multiply`, for the call's type.
void multiply_any(const Call& call, const Matrix& left, const Matrix& right, const Destination& to);

/// The first failure of a batch, which the kernels report.
AtomicWord* new_report(const Call& call);
/// It waits for the stream.
void throw_if_failed(const Call& call, const char* op, const AtomicWord* report);

/// Clears each matrix of `gradient`, of `size` entries, whose `grad_size` in `grad` are all zero.
template <class T>
void clear_where_zero(const Call& call, int64_t count, const T* grad, int64_t grad_size,
                      T* gradient, int64_t size) {
  auto* const is_zero = call.room<uint8_t>(count);
  call.fill(is_zero, 1, count);
  call.for_each(count * grad_size, [=] __device__(int64_t place) {
    if (size_of(grad[place]) != 0) is_zero[place / grad_size] = 0;
  });
  call.for_each(count * size, [=] __device__(int64_t place) {
    if (is_zero[place / size] != 0) gradient[place] = T{};
  });
}

template <class Body>
void add_kernels(extension::Definition definition, Body body) {
  definition.kernel<float, double, Pair<float>, Pair<double>>(kDeviceType, body);
}

}  // namespace oarlock::gpu::inversion
