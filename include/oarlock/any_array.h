// A number, a dense tensor or a sparse array: what element-wise operators take and give.
#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

enum class Storage { kDense, kCsr, kCsc, kRowSparse };

/// A view that knows whether it may be written. Made from a Tensor, it keeps that alive.
class Elements : public TensorView {
 public:
  Elements(const TensorView& view) : TensorView(view) {}
  Elements(const MutableTensorView& view) : TensorView(view), is_writable_(true) {}
  Elements(const Tensor& tensor)
      : TensorView(tensor), is_writable_(true), owner_(std::make_shared<Tensor>(tensor)) {}

  /// A vector, array or span, as one dimension.
  template <class Container, class = typename Container::iterator>
  Elements(Container& values)
      : TensorView(values), is_writable_(std::is_convertible_v<decltype(values.data()), void*>) {}

  [[nodiscard]] bool is_writable() const { return is_writable_; }
  /// The tensor that the memory belongs to, or null if it is the caller's.
  [[nodiscard]] const Tensor* owner() const { return owner_.get(); }

  /// The same memory, read another way.
  [[nodiscard]] Elements with_layout(const Dims& shape, const Dims& strides) const {
    Elements other = *this;
    static_cast<TensorView&>(other) = TensorView::with_layout(shape, strides);
    return other;
  }

 private:
  bool is_writable_ = false;
  std::shared_ptr<const Tensor> owner_;
};

/// Copies share their memory. sparse.h says what the parts of a sparse one mean.
class OARLOCK_API AnyArray {
 public:
  /// A plain number. Like Python's in NumPy, it takes the other operand's precision.
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  AnyArray(T number) {
    using Whole = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    using Wide = std::conditional_t<std::is_floating_point_v<T>, double, Whole>;
    hold<std::conditional_t<std::is_same_v<T, bool>, bool, Wide>>(number);
  }
  template <class T>
  AnyArray(std::complex<T> number) {
    hold<std::complex<double>>(number);
  }

  /// A dense tensor, or a view of one.
  template <std::convertible_to<Elements> Dense>
  AnyArray(Dense&& dense) {  // NOLINT(bugprone-forwarding-reference-overload): it is constrained
    hold_dense(std::forward<Dense>(dense), /*is_number=*/false);
  }

  /// A sparse array that is not checked until it is used. Row-sparse storage ignores `offsets`.
  AnyArray(Storage storage, const Elements& offsets, const Elements& indices,
           const Elements& values, const Dims& shape)
      : parts_(std::make_shared<Parts>(Parts{storage, offsets, indices, values, shape, false})) {}

  [[nodiscard]] Storage storage() const { return parts_->storage; }
  [[nodiscard]] bool is_sparse() const { return storage() != Storage::kDense; }
  [[nodiscard]] bool is_number() const { return parts_->is_number; }
  [[nodiscard]] const Dims& shape() const { return parts_->shape; }
  [[nodiscard]] DType dtype() const { return values().dtype(); }
  /// How many values are stored.
  [[nodiscard]] int64_t nnz() const { return values().size(); }

  /// Empty where the storage has none.
  [[nodiscard]] const Elements& offsets() const { return parts_->offsets; }
  [[nodiscard]] const Elements& indices() const { return parts_->indices; }
  [[nodiscard]] const Elements& values() const { return parts_->values; }

  /// With zeros for absent entries. A dense result comes back as it is, without a copy.
  [[nodiscard]] Tensor to_dense() const;

 private:
  struct Parts {
    Storage storage;
    Elements offsets;
    Elements indices;
    Elements values;
    Dims shape;
    bool is_number;
  };

  template <class Held, class T>
  void hold(T number) {
    const Tensor tensor(dtype_of<Held>(), {});
    *tensor.data<Held>() = static_cast<Held>(number);
    hold_dense(tensor, /*is_number=*/true);
  }

  void hold_dense(const Elements& values, bool is_number) {
    const TensorView none(static_cast<const int32_t*>(nullptr), {0});
    parts_ = std::make_shared<Parts>(
        Parts{Storage::kDense, none, none, values, values.shape(), is_number});
  }

  std::shared_ptr<const Parts> parts_;
};

}  // namespace oarlock
