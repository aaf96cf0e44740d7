// A number, a dense tensor or a sparse array: what operators take and give.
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
  Elements(Tensor tensor)
      : TensorView(tensor),
        is_writable_(true),
        owner_(std::make_shared<Tensor>(std::move(tensor))) {}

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
  AnyArray(T number) : values_(hold<Widest<T>>(number)), is_number_(true) {}
  template <class T>
  AnyArray(std::complex<T> number)
      : values_(hold<std::complex<double>>(number)), is_number_(true) {}

  /// A dense tensor, or a view of one.
  template <std::convertible_to<Elements> Dense>
  AnyArray(Dense&& dense)  // NOLINT(bugprone-forwarding-reference-overload): it is constrained
      : values_(std::forward<Dense>(dense)) {}

  /// A sparse array that is not checked until it is used. Row-sparse storage ignores `offsets`.
  AnyArray(Storage storage, const Elements& offsets, const Elements& indices, Elements values,
           const Dims& shape)
      : values_(std::move(values)),
        layout_(std::make_shared<Layout>(Layout{storage, offsets, indices, shape})) {}

  [[nodiscard]] Storage storage() const { return layout_ ? layout_->storage : Storage::kDense; }
  [[nodiscard]] bool is_sparse() const { return storage() != Storage::kDense; }
  [[nodiscard]] bool is_number() const { return is_number_; }
  [[nodiscard]] const Dims& shape() const { return layout_ ? layout_->shape : values_.shape(); }
  [[nodiscard]] DType dtype() const { return values_.dtype(); }
  /// How many values are stored.
  [[nodiscard]] int64_t nnz() const { return values_.size(); }

  /// Empty where the storage has none.
  [[nodiscard]] const Elements& offsets() const { return layout_ ? layout_->offsets : none(); }
  [[nodiscard]] const Elements& indices() const { return layout_ ? layout_->indices : none(); }
  [[nodiscard]] const Elements& values() const { return values_; }

  /// With zeros for absent entries. A dense result comes back as it is, without a copy.
  [[nodiscard]] Tensor to_dense() const;

 private:
  struct Layout {
    Storage storage;
    Elements offsets;
    Elements indices;
    Dims shape;
  };

  template <class T>
  using Whole = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  template <class T>
  using Widest = std::conditional_t<std::is_floating_point_v<T>, double,
                                    std::conditional_t<std::is_same_v<T, bool>, bool, Whole<T>>>;

  template <class Held, class T>
  static Tensor hold(T number) {
    Tensor tensor(dtype_of<Held>(), {});
    *tensor.data<Held>() = static_cast<Held>(number);
    return tensor;
  }

  static const Elements& none();

  Elements values_;
  /// Null for a dense array, which then costs no more than its view.
  std::shared_ptr<const Layout> layout_;
  bool is_number_ = false;
};

}  // namespace oarlock
