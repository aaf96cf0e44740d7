#include "core/numbers.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "base/parallel.h"
#include "core/floats.h"
#include "core/integers.h"
#include "core/layout.h"

namespace oarlock {
namespace {

// Strided elements are first put side by side, this many at a time, so that conversions vectorise.
constexpr int64_t kStagedElements = 256;
// A huge page, so that threads do not wait for each other's first touch.
constexpr int64_t kBytesPerCopyTask = int64_t{2} << 20;

/// Any byte but zero is true.
enum class Flag : uint8_t {};

template <class To, class From>
To converted_number(From value) {
  if constexpr (std::is_same_v<From, Flag>) {
    return converted_number<To>(value == Flag{} ? 0 : 1);
  } else if constexpr (is_complex(dtype_of<To>())) {
    if constexpr (is_complex(dtype_of<From>()))
      return To(value);
    else
      return To(static_cast<RealOf<To>>(value));
  } else if constexpr (is_complex(dtype_of<From>())) {
    return static_cast<To>(value.real());
  } else {
    return static_cast<To>(+value);
  }
}

template <class To, class From>
void convert_each(const void* from, int64_t count, To* to) {
  for (int64_t place = 0; place < count; ++place) {
    to[place] = converted_number<To>(static_cast<const From*>(from)[place]);
  }
}

void convert_plain(const void* from, DType own, int64_t count, DType dtype, void* target) {
  visit_arithmetic(dtype, [&]<class To>(To) {
    const auto convert_from = [&]<class From>(From) {
      convert_each<To, From>(from, count, static_cast<To*>(target));
    };
    if (own == kBool) return convert_from(Flag{});
    if (own.is_integer()) return visit_integer_type(own, convert_from);
    if constexpr (is_inexact(dtype_of<To>())) {
      is_half(own) ? visit_float(own, convert_from) : visit_inexact(own, convert_from);
    }
  });
}

template <class PlaceOf>
void pick_and_convert(const Strip& from, int64_t count, DType dtype, void* to, PlaceOf place_of) {
  const auto pick = [&](int64_t first, int64_t end, void* target) {
    visit_item(from.dtype, [&]<class T>(T) {
      const T* items = reinterpret_cast<const T*>(from.data);
      T* picked = static_cast<T*>(target);
      // Copies, which the stores cannot alias.
      const PlaceOf place = place_of;
      const int64_t stop = end;
#pragma GCC unroll 4
      for (int64_t next = first; next < stop; ++next) {
        *picked++ = items[place(next)];
      }
    });
  };
  if (from.dtype == dtype) return pick(0, count, to);
  alignas(kLargestItem) std::array<std::byte, kStagedElements * kLargestItem> staged;
  for (int64_t first = 0; first < count; first += kStagedElements) {
    const int64_t end = std::min(first + kStagedElements, count);
    pick(first, end, staged.data());
    convert_plain(staged.data(), from.dtype, end - first, dtype,
                  static_cast<std::byte*>(to) + first * dtype.bytes());
  }
}

template <class Work>
void share_elements(const Tensor& tensor, const Work& work) {
  parallel_parts(tensor.size(), kBytesPerCopyTask / tensor.dtype().bytes(),
                 threads_for(static_cast<double>(tensor.size())), work);
}

}  // namespace

void convert(const Strip& from, int64_t count, DType dtype, void* to) {
  if (count == 0) return;
  if (from.step != 1) {
    pick_and_convert(from, count, dtype, to, [step = from.step](int64_t k) { return k * step; });
  } else if (from.dtype == dtype) {
    std::memmove(to, from.data, count * dtype.bytes());
  } else {
    convert_plain(from.data, from.dtype, count, dtype, to);
  }
}

template <class Place>
void convert_at(const Strip& from, const Place* places, int64_t count, DType dtype, void* to) {
  if (from.step == 1) {
    return pick_and_convert(from, count, dtype, to, [places](int64_t k) { return places[k]; });
  }
  pick_and_convert(from, count, dtype, to,
                   [places, step = from.step](int64_t k) { return places[k] * step; });
}

template void convert_at(const Strip&, const int32_t*, int64_t, DType, void*);
template void convert_at(const Strip&, const int64_t*, int64_t, DType, void*);

void scatter(const void* from, int64_t count, DType dtype, void* to, int64_t step) {
  if (step == 1) return convert({from, dtype}, count, dtype, to);
  visit_item(dtype, [=]<class T>(T) {
    const T* items = static_cast<const T*>(from);
    T* target = static_cast<T*>(to);
    for (int64_t place = 0, end = count, gap = step; place < end; ++place) {
      target[place * gap] = items[place];
    }
  });
}

void add_to(void* sums, const void* terms, int64_t count, DType dtype) {
  const auto add_as = [=]<class T>(T) {
    for (int64_t place = 0, end = is_complex(dtype) ? 2 * count : count; place < end; ++place) {
      static_cast<T*>(sums)[place] += static_cast<const T*>(terms)[place];
    }
  };
  if (real_type(dtype) == kFloat32) return add_as(float{});
  if (real_type(dtype) == kFloat64) return add_as(double{});
  if (dtype.bits == 32) return add_as(uint32_t{});
  add_as(uint64_t{});
}

Tensor converted(const TensorView& from, DType dtype) {
  Tensor copy(dtype, from.shape());
  const BatchOffsets elements(from.shape(), from.strides(), 0);
  const int64_t width = elements.stride() ? elements.count() : from.shape()[from.rank() - 1];
  const int64_t step = elements.stride() ? *elements.stride() : Strip(from).step;
  share_elements(copy, [&](int64_t first, int64_t end) {
    while (first < end) {
      const int64_t count = std::min(end - first, width - first % width);
      const Strip line(from.bytes() + elements[first] * from.dtype().bytes(), from.dtype(), step);
      convert(line, count, dtype, copy.bytes() + first * dtype.bytes());
      first += count;
    }
  });
  return copy;
}

Elements as_matrix(const Elements& elements) {
  const Dims shape = elements.shape().slice(1, elements.rank());
  const Dims strides = elements.strides().slice(1, elements.rank());
  const BatchOffsets row(shape, strides, 0);
  if (!row.stride()) return as_matrix(converted(elements, elements.dtype()));
  return elements.with_layout({elements.shape()[0], row.count()},
                              {elements.strides()[0], row.count() > 1 ? *row.stride() : 1});
}

Tensor zeros(DType dtype, const Dims& shape) {
  Tensor tensor(dtype, shape);
  share_elements(tensor, [&](int64_t first, int64_t end) {
    std::memset(tensor.bytes() + first * dtype.bytes(), 0, (end - first) * dtype.bytes());
  });
  return tensor;
}

}  // namespace oarlock
