#include <algorithm>

#include "backends/cpu/adding.h"
#include "backends/cpu/simd_math.h"
#include "base/parallel.h"
#include "core/layout.h"
#include "oarlock/device.h"

OARLOCK_BEGIN_TARGET
namespace {

template <class T>
T add_up_squares(const T* entries, int64_t count) {
  Vec<T> sums{};
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const Vec<T> some = load_first(entries + first, std::min<int64_t>(count - first, kLanes<T>));
    sums = multiply_add(some, some, sums);
  }
  return sum_across(sums)[0];
}

template <class T>
void sum_of_squares(Call& call) {
  const TensorView& given = call.input("x");
  const AnyArray x = is_row_major(given) ? AnyArray(given) : to_device(given, call.device);
  const MutableTensorView y = call.output("y");
  const int64_t entries = call.size("M") * call.size("N");
  parallel_for(y.size(), threads_for(static_cast<double>(given.size())), [&](int64_t matrix) {
    y.data<T>()[offset_of(matrix, y.shape(), y.strides())] =
        add_up_squares(x.values().data<T>() + matrix * entries, entries);
  });
}

}  // namespace

void add_squares_kernels(Backend& backend) {
  add_kernel(backend, "sum_of_squares", kFloat32, sum_of_squares<float>);
  add_kernel(backend, "sum_of_squares", kFloat64, sum_of_squares<double>);
}

OARLOCK_END_TARGET
