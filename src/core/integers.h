// Reading indices and masks of whatever integer type and strides the caller has.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "base/message.h"
#include "core/layout.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// Calls `visit` with an integer of that type. Booleans come as bytes.
template <class Visit>
void visit_integer_type(DType dtype, Visit visit) {
  const auto as = [&]<class Signed>(Signed) {
    if (dtype.kind == DType::Kind::kInt) {
      visit(Signed{});
    } else {
      visit(std::make_unsigned_t<Signed>{});
    }
  };
  switch (dtype.bits) {
    case 8:
      return as(int8_t{});
    case 16:
      return as(int16_t{});
    case 32:
      return as(int32_t{});
    default:
      return as(int64_t{});
  }
}

/// Calls `visit` with a pointer to the first element, as its own type.
template <class Visit>
void visit_integers(const TensorView& view, Visit visit) {
  visit_integer_type(view.dtype(),
                     [&]<class T>(T) { visit(reinterpret_cast<const T*>(view.bytes())); });
}

/// Throws unless `view` holds booleans or integers. Floats are refused because both conventions are
/// common: 0 hides in one, and keeps in the other.
void check_mask_type(std::string_view who, std::string_view name, const TensorView& view);

/// An argument of indices: on the CPU, of an integer type, and of a rank in the given range.
class IndexArgument {
 public:
  IndexArgument(std::string_view who, std::string_view name, const TensorView& view, int min_rank,
                int max_rank);

  [[nodiscard]] const Dims& shape() const { return view_.shape(); }
  /// The size of the last dimension.
  [[nodiscard]] int64_t length() const { return shape()[shape().size() - 1]; }

  /// Copies `count` entries of the last dimension, from entry `first` of row number `row`. Unless
  /// each is from 0 to `most`, throws "name[i] is x, but <why>".
  template <class Out>
  void read(int64_t row, int64_t first, int64_t count, int64_t most, std::string_view why,
            Out* out) const {
    const int64_t stride = view_.strides()[view_.rank() - 1];
    const int64_t start = offset_of(row, rows_, view_.strides()) + first * stride;
    const auto bound = static_cast<uint64_t>(most) + 1;
    visit_integers(view_, [&](const auto* data) {
      // Negative values wrap to huge ones. Checking afterwards keeps this loop free of branches.
      bool valid = true;
      for (int64_t i = 0; i < count; ++i) {
        valid &= static_cast<uint64_t>(+data[start + i * stride]) < bound;
        out[i] = static_cast<Out>(+data[start + i * stride]);
      }
      for (int64_t i = 0; !valid && i < count; ++i) {
        const auto value = +data[start + i * stride];
        if (static_cast<uint64_t>(value) >= bound) reject(row, first + i, concat(value), why);
      }
    });
  }

  /// Throws "name[row, place] is value, but <why>".
  [[noreturn]] void reject(int64_t row, int64_t place, std::string_view value,
                           std::string_view why) const;

 private:
  std::string_view who_;
  std::string_view name_;
  TensorView view_;
  Dims rows_;
};

/// Throws unless `view` is on the CPU, with a rank in the given range.
void check_host_rank(std::string_view who, std::string_view name, const TensorView& view,
                     int min_rank, int max_rank);

/// The integers of the input `name` in `dtype`, which is int32 or int64. Throws if one does not
/// fit.
Tensor with_index_type(std::string_view who, std::string_view name, const TensorView& indices,
                       DType dtype);

}  // namespace oarlock
