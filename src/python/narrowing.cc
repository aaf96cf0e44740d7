#include "python/narrowing.h"

#include <cmath>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "base/message.h"
#include "core/layout.h"
#include "core/numbers.h"

namespace oarlock::python {
namespace {

template <class Wide, class Narrow>
bool survives_narrowing(Wide before, Narrow after) {
  if constexpr (std::is_integral_v<Wide>) {
    return std::cmp_equal(before, after);
  } else {
    return std::isinf(before) == std::isinf(after);
  }
}

/// Both are row-major. A complex number is two of `Wide`.
template <class Wide, class Narrow>
void require_survival(std::string_view who, std::string_view name, const TensorView& wide,
                      const TensorView& narrow) {
  const auto* before = reinterpret_cast<const Wide*>(wide.bytes());
  const auto* after = reinterpret_cast<const Narrow*>(narrow.bytes());
  const int64_t parts = is_complex(wide.dtype()) ? 2 : 1;
  for (int64_t place = 0, end = parts * wide.size(); place < end; ++place) {
    if (survives_narrowing(before[place], after[place])) continue;
    const std::string element =
        wide.rank() == 0 ? std::string(name) : element_name(name, place / parts, wide.shape());
    fail(who, element, parts == 1 ? " is " : " has a part ", before[place], ", but must fit in ",
         narrow.dtype(), " unless jax_enable_x64 is set");
  }
}

}  // namespace

Tensor narrowed(std::string_view who, std::string_view name, const TensorView& wide, DType dtype) {
  if (!wide.device().is_cpu() || real_type(wide.dtype()).bits != 64 ||
      real_type(dtype).bits != 32 || dtype.kind != wide.dtype().kind) {
    fail<TypeError>(who, name, " is ", wide.dtype(), ", which on ", wide.device(),
                    " takes jax_enable_x64");
  }
  if (!is_row_major(wide)) return narrowed(who, name, converted(wide, wide.dtype()), dtype);
  Tensor narrow = converted(wide, dtype);
  if (is_inexact(dtype)) {
    require_survival<double, float>(who, name, wide, narrow);
  } else if (dtype == kInt32) {
    require_survival<int64_t, int32_t>(who, name, wide, narrow);
  } else {
    require_survival<uint64_t, uint32_t>(who, name, wide, narrow);
  }
  return narrow;
}

}  // namespace oarlock::python
