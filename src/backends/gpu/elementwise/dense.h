// Writing every element of a row-major array, from one view or from two.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arithmetic.h"
#include "backends/gpu/elementwise/values.h"
#include "backends/gpu/walk.h"

namespace oarlock::gpu::elementwise {

/// The views have one shape.
template <class... Others>
Walk<Place, 1 + sizeof...(Others)> walk_of(const Values& first, const Others&... others) {
  Walk<Place, 1 + sizeof...(Others)> walk;
  for (size_t axis = first.shape.size(); axis-- > 0;) {
    walk.add({first.shape[axis], {first.steps[axis], others.steps[axis]...}});
  }
  return walk;
}

template <class T>
__global__ void convert_elements(Walk<Place, 1> walk, Source source, bool negates, T* out,
                                 int64_t count) {
  OARLOCK_ROLLED
  for (const int64_t item : items_of_thread(count)) {
    Place place[1];
    walk.advance(0, item, place);
    const int64_t at = source.locate(place[0]);
    const T value = at == kAbsent ? T{} : load_as<T>(source.data, source.dtype, at);
    out[item] = negates ? T{} - value : value;
  }
}

inline void convert_into(const Call& call, const Values& from, const Source& to,
                         bool negates = false) {
  const int64_t count = element_count(from.shape);
  if (count == 0) return;
  if (from.source.dtype == to.dtype && from.is_row_major() && !negates) {
    return call.copy(to.data, from.source.data, count * to.dtype.bytes());
  }
  visit_type(to.dtype, [&]<class T>(T) {
    call.launch(convert_elements<T>, threads_for(count), walk_of(from), from.source, negates,
                static_cast<T*>(to.data), count);
  });
}

/// Row-major and of this type, by a copy if need be.
inline Values packed(const Call& call, const Values& values, DType dtype) {
  if (values.source.dtype == dtype && values.is_row_major()) {
    return row_major(values.source.data, dtype, values.shape);
  }
  Values copy = new_values(call, dtype, values.shape);
  convert_into(call, values, copy.source);
  return copy;
}

/// An element that the view repeats is converted once.
inline Values in_call_type(const Call& call, const Values& values) {
  if (values.source.dtype == call.dtype()) return values;
  Values distinct = values;
  for (size_t axis = 0; axis < values.shape.size(); ++axis) {
    if (values.steps[axis].offset == 0 && values.steps[axis].key == 0) distinct.shape[axis] = 1;
  }
  return broadcast(packed(call, distinct, call.dtype()), values.shape);
}

/// Neighbouring cells of a sparse array whose entries are single elements.
template <class T>
OARLOCK_DEVICE Pack<T> read_stored(const T* entries, const DirectoryWord& word) {
  const T* next = entries + (word.end - __popcll(word.stored));
  Pack<T> pack{};
  OARLOCK_UNROLL
  for (int item = 0; item < Pack<T>::kCount; ++item) {
    if ((word.stored >> item & 1) != 0) pack.items[item] = *next++;
  }
  return pack;
}

template <class T>
OARLOCK_DEVICE Pack<T> read_pack(const Source& source, const Place& place, const Place& step,
                                 int count) {
  const T* data = static_cast<const T*>(source.data);
  if (step.key == 0) {
    const int64_t at = source.locate(place);
    return at == kAbsent ? Pack<T>{} : load_pack(data + at, count, step.offset);
  }
  // No axis lies inside a keyed one here, so an entry is one element, and the offset is 0.
  const int in_word = static_cast<int>(place.key & (DirectoryWord::kCells - 1));
  if (source.directory != nullptr && step.key == 1 && in_word + count <= DirectoryWord::kCells) {
    return read_stored(data, source.word_from(place.key));
  }
  Pack<T> pack{};
  OARLOCK_UNROLL
  for (int item = 0; item < Pack<T>::kCount; ++item) {
    const int64_t at = item < count ? source.locate({0, place.key + item * step.key}) : kAbsent;
    if (at != kAbsent) pack.items[item] = data[at];
  }
  return pack;
}

/// A thread writes 16 bytes of a line along the innermost axis.
template <class T>
__global__ void combine_elements(Walk<Place, 2> walk, Operation operation, Source x, Source y,
                                 T* out, int64_t lines) {
  const auto inner = walk.axes[0];
  const auto packs = ceil_div<uint64_t>(inner.size, Pack<T>::kCount);
  OARLOCK_ROLLED
  for (const uint64_t item : items_of_thread(static_cast<int64_t>(lines * packs))) {
    const uint64_t line = lines == 1 ? 0 : item / packs;
    const auto first = static_cast<int64_t>(item - line * packs) * Pack<T>::kCount;
    const int count = at_most(Pack<T>::kCount, inner.size - first);
    Place places[] = {inner.steps[0] * first, inner.steps[1] * first};
    walk.advance(1, line, places);
    const Pack<T> left = read_pack<T>(x, places[0], inner.steps[0], count);
    const Pack<T> right = read_pack<T>(y, places[1], inner.steps[1], count);
    store_pack(out + line * inner.size + first, count, apply(operation, left, right));
  }
}

/// The views have one shape, and any types.
inline void combine_into(const Call& call, Operation operation, const Values& x, const Values& y,
                         void* out) {
  const int64_t count = element_count(x.shape);
  if (count == 0) return;
  const Values left = in_call_type(call, x);
  const Values right = in_call_type(call, y);
  const auto walk = walk_of(left, right);
  const int64_t lines = count / walk.axes[0].size;
  visit_type(call.dtype(), [&]<class T>(T) {
    const int64_t packs = ceil_div(walk.axes[0].size, Pack<T>::kCount);
    call.launch(combine_elements<T>, threads_for(lines * packs), walk, operation, left.source,
                right.source, static_cast<T*>(out), lines);
  });
}

inline Values combined(const Call& call, Operation operation, const Values& x, const Values& y) {
  Values out = new_values(call, call.dtype(), x.shape);
  combine_into(call, operation, x, y, out.source.data);
  return out;
}

}  // namespace oarlock::gpu::elementwise
