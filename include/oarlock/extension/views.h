// A kernel's tensors. Views are cheap to copy, and valid until the kernel returns.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "oarlock/abi.h"
#include "oarlock/dtype.h"
#include "oarlock/extension/errors.h"

namespace oarlock::extension {

using oarlock::DType;
using oarlock::kBool;
using oarlock::kComplex128;
using oarlock::kComplex64;
using oarlock::kFloat32;
using oarlock::kFloat64;
using oarlock::kInt32;
using oarlock::kInt64;

using Shape = std::vector<int64_t>;

/// Specialise it for a type that C++ lacks, such as a float of 16 bits.
template <class T>
inline constexpr DType kDTypeOf = dtype_of<T>();

namespace detail {

constexpr OarlockDType to_abi(DType dtype) {
  return {static_cast<uint8_t>(dtype.kind), dtype.bits, 1};
}

constexpr DType from_abi(OarlockDType dtype) {
  return {static_cast<DType::Kind>(dtype.code), dtype.bits};
}

}  // namespace detail

/// A tensor of any type.
class AnyView {
 public:
  explicit AnyView(const OarlockTensor& tensor) : tensor_(&tensor) {}

  [[nodiscard]] DType dtype() const { return detail::from_abi(tensor_->dtype); }
  [[nodiscard]] OarlockDevice device() const { return tensor_->device; }
  [[nodiscard]] int rank() const { return tensor_->ndim; }
  [[nodiscard]] Shape shape() const { return {tensor_->shape, tensor_->shape + rank()}; }
  /// Negative axes count from the end.
  [[nodiscard]] int64_t shape(int64_t axis) const { return tensor_->shape[place_of(axis)]; }
  /// In elements.
  [[nodiscard]] int64_t stride(int64_t axis) const { return tensor_->strides[place_of(axis)]; }

  /// The number of elements.
  [[nodiscard]] int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank(); ++axis) {
      count *= tensor_->shape[axis];
    }
    return count;
  }

  /// For a device whose handles are not addresses, such as a cl_mem.
  [[nodiscard]] void* handle() const { return tensor_->data; }
  [[nodiscard]] int64_t byte_offset() const { return static_cast<int64_t>(tensor_->byte_offset); }

 protected:
  const OarlockTensor* tensor_;

 private:
  [[nodiscard]] int64_t place_of(int64_t axis) const {
    if (axis < -rank() || axis >= rank()) {
      fail("the axis is ", axis, ", but the array has ", rank(), " dimensions");
    }
    return axis < 0 ? axis + rank() : axis;
  }
};

/// A tensor of T, which is const for an input. Indices are not checked.
template <class T>
class View : public AnyView {
 public:
  /// Throws unless it holds T. `name` is for that message.
  explicit View(const AnyView& view, const char* name = "an array")
      : AnyView(view), data_(static_cast<T*>(view.handle())) {
    constexpr DType kWanted = kDTypeOf<std::remove_const_t<T>>;
    if (dtype() != kWanted) {
      fail<TypeError>(name, " is ", dtype(), ", but the kernel takes it for ", kWanted);
    }
    if (data_ == nullptr && size() > 0) {
      fail<TypeError>(name, " has no values in a rule, so leave the type out of input<T>");
    }
  }

  /// The first element's address, on its device.
  [[nodiscard]] T* data() const { return data_; }

  /// Counts through a row-major tensor, which all are unless the kernel asked for strides.
  T& operator[](int64_t place) const { return data_[place]; }

  /// One index for each dimension, with any strides.
  template <class... Indices>
  T& operator()(Indices... indices) const {
    [[maybe_unused]] const int64_t* stride = tensor_->strides;
    int64_t place = 0;
    ((place += static_cast<int64_t>(indices) * *stride++), ...);
    return data_[place];
  }

 private:
  T* data_;
};

/// A pattern, whose rows are its heads' queries, one head after another. A rule has only its sizes,
/// which are -1 while a program is being traced.
class PatternView {
 public:
  explicit PatternView(const OarlockArgument& pattern) : pattern_(&pattern) {
    if (pattern.kind != OARLOCK_PATTERN) fail<TypeError>(pattern.name, " is absent, or no pattern");
  }

  [[nodiscard]] Shape shape() const { return {pattern_->shape, pattern_->shape + pattern_->ndim}; }
  /// Row r has the runs from run_offsets()[r] up to run_offsets()[r + 1].
  [[nodiscard]] View<const int64_t> run_offsets() const { return part<int64_t>(0); }
  /// [n, 3]: each run's first key, number of keys and step.
  [[nodiscard]] View<const int32_t> runs() const { return part<int32_t>(1); }

  /// On the CPU, calls `visit(key)` for a row's keys, in ascending order.
  template <class Visit>
  void for_each_key(int64_t row, const Visit& visit) const {
    const int64_t* offsets = run_offsets().data();
    const int32_t* all = runs().data();
    for (const int32_t* run = all + 3 * offsets[row]; run < all + 3 * offsets[row + 1]; run += 3) {
      for (int64_t place = 0; place < run[1]; ++place) {
        visit(run[0] + place * run[2]);
      }
    }
  }

 private:
  template <class T>
  [[nodiscard]] View<const T> part(int place) const {
    if (pattern_->num_parts == 0) fail<TypeError>(pattern_->name, " has no keys in a rule");
    return View<const T>(AnyView(pattern_->parts[place]));
  }

  const OarlockArgument* pattern_;
};

/// Calls `visit.operator()<T>()` with the one of `Types` that is `dtype`.
///
///   dispatch<int32_t, int64_t>(view.dtype(), [&]<class T>() { ... });
template <class... Types, class Visit>
void dispatch(DType dtype, const Visit& visit) {
  if (((dtype == kDTypeOf<Types> && (visit.template operator()<Types>(), true)) || ...)) return;
  const std::string known = ((" or " + to_string(kDTypeOf<Types>)) + ...);
  fail<TypeError>("an array is ", dtype, ", but must be ", known.substr(4));
}

}  // namespace oarlock::extension
