#include "core/integers.h"

#include <algorithm>
#include <utility>

#include "core/numbers.h"

namespace oarlock {

void check_mask_type(std::string_view who, std::string_view name, const TensorView& view) {
  if (view.dtype() != kBool && !view.dtype().is_integer()) {
    fail<TypeError>(who, name, " is ", view.dtype(), ", but must hold booleans or integers,",
                    " true where attention is allowed");
  }
}

Tensor with_index_type(std::string_view who, std::string_view name, const TensorView& indices,
                       DType dtype) {
  const Tensor plain = converted(indices, indices.dtype());
  visit_integers(plain, [&](const auto* first) {
    const auto* last = first + plain.size();
    const auto* misfit = std::find_if_not(first, last, [dtype](auto value) {
      return dtype == kInt32 ? std::in_range<int32_t>(value) : std::in_range<int64_t>(value);
    });
    if (misfit == last) return;
    fail(who, element_name(name, misfit - first, plain.shape()), " is ", +*misfit,
         ", but must fit in ", dtype);
  });
  return converted(plain, dtype);
}

void check_host_rank(std::string_view who, std::string_view name, const TensorView& view,
                     int min_rank, int max_rank) {
  if (!view.device().is_cpu()) {
    fail<DeviceError>(who, name, " is on ", view.device(), ", but must be on the CPU");
  }
  if (view.rank() < min_rank || view.rank() > max_rank) {
    fail(who, name, " has the shape ", view.shape(), ", but its rank must be ",
         min_rank == max_rank ? concat(min_rank) : concat("from ", min_rank, " to ", max_rank));
  }
}

IndexArgument::IndexArgument(std::string_view who, std::string_view name, const TensorView& view,
                             int min_rank, int max_rank)
    : who_(who), name_(name), view_(view) {
  if (!view.dtype().is_integer()) {
    fail<TypeError>(who, name, " is ", view.dtype(), ", but must hold integers");
  }
  check_host_rank(who, name, view, min_rank, max_rank);
  rows_ = leading_dims(view.shape(), 1);
}

void IndexArgument::reject(int64_t row, int64_t place, std::string_view value,
                           std::string_view why) const {
  fail(who_, element_name(name_, row * length() + place, shape()), " is ", value, ", but ", why);
}

}  // namespace oarlock
