// Writing every element of a row-major array, from one view or from two.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arithmetic.h"
#include "backends/gpu/elementwise/packs.h"
#include "backends/gpu/elementwise/values.h"

namespace oarlock::gpu::elementwise {

/// The axes of two views of one shape, innermost first, and joined wherever both allow it.
struct Walk {
  static constexpr int kMaxAxes = 16;

  struct Axis {
    int64_t size = 1;
    Place x;
    Place y;
  };

  Walk(const Values& x, const Values& y) {
    for (size_t axis = x.shape.size(); axis-- > 0;) {
      if (x.shape[axis] != 1) add({x.shape[axis], x.steps[axis], y.steps[axis]});
    }
  }

  void add(const Axis& outer) {
    Axis& last = axes[std::max(rank - 1, 0)];
    const auto continues = [&](const Place& step, const Place& inner) {
      return step.offset == inner.offset * last.size && step.key == inner.key * last.size;
    };
    if (rank > 0 && continues(outer.x, last.x) && continues(outer.y, last.y)) {
      last.size *= outer.size;
    } else {
      axes[rank++] = outer;
    }
  }

  /// Moves to an element, which is numbered by the axes from `first` on.
  OARLOCK_DEVICE void advance(int first, uint64_t number, Place& x, Place& y) const {
    OARLOCK_ROLLED
    for (int axis = first; number != 0; ++axis) {
      const uint64_t outer = axis + 1 == rank ? 0 : number / axes[axis].size;
      const auto steps = static_cast<int64_t>(number - outer * axes[axis].size);
      x.advance(steps, axes[axis].x);
      y.advance(steps, axes[axis].y);
      number = outer;
    }
  }

  int rank = 0;
  Axis axes[kMaxAxes];
};

template <class T>
__global__ void convert_elements(Walk walk, Source source, bool negates, T* out, int64_t count) {
  OARLOCK_ROLLED
  for (const int64_t item : items_of_thread(count)) {
    Place place;
    Place unused;
    walk.advance(0, item, place, unused);
    const int64_t at = source.locate(place);
    const T value = at == kAbsent ? T{} : load_as<T>(source.data, source.dtype, at);
    out[item] = negates ? T{} - value : value;
  }
}

inline void convert_into(const Job& job, const Values& from, const Source& to,
                         bool negates = false) {
  const int64_t count = element_count(from.shape);
  if (count == 0) return;
  if (from.source.dtype == to.dtype && from.is_row_major() && !negates) {
    return job.queue.copy(to.data, from.source.data, count * to.dtype.bytes());
  }
  visit_type(to.dtype, [&]<class T>(T) {
    job.queue.launch(convert_elements<T>, threads_for(count), Walk(from, from), from.source,
                     negates, static_cast<T*>(to.data), count);
  });
}

/// Row-major and of this type, by a copy if need be.
inline Values packed(const Job& job, const Values& values, DType dtype) {
  if (values.source.dtype == dtype && values.is_row_major()) {
    return row_major(values.source.data, dtype, values.shape);
  }
  Values copy = new_values(job, dtype, values.shape);
  convert_into(job, values, copy.source);
  return copy;
}

/// An element that the view repeats is converted once.
inline Values in_job_type(const Job& job, const Values& values) {
  if (values.source.dtype == job.dtype) return values;
  Values distinct = values;
  for (size_t axis = 0; axis < values.shape.size(); ++axis) {
    if (values.steps[axis].offset == 0 && values.steps[axis].key == 0) distinct.shape[axis] = 1;
  }
  return broadcast(packed(job, distinct, job.dtype), values.shape);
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
__global__ void combine_elements(Walk walk, Operation operation, Source x, Source y, T* out,
                                 int64_t lines) {
  const Walk::Axis inner = walk.axes[0];
  const auto packs = ceil_div<uint64_t>(inner.size, Pack<T>::kCount);
  OARLOCK_ROLLED
  for (const uint64_t item : items_of_thread(static_cast<int64_t>(lines * packs))) {
    const uint64_t line = lines == 1 ? 0 : item / packs;
    const auto first = static_cast<int64_t>(item - line * packs) * Pack<T>::kCount;
    const int count = pack_length<T>(first, inner.size);
    Place in_x;
    Place in_y;
    in_x.advance(first, inner.x);
    in_y.advance(first, inner.y);
    walk.advance(1, line, in_x, in_y);
    const Pack<T> left = read_pack<T>(x, in_x, inner.x, count);
    const Pack<T> right = read_pack<T>(y, in_y, inner.y, count);
    store_pack(out + line * inner.size + first, count, apply(operation, left, right));
  }
}

/// The views have one shape, and any types.
inline void combine_into(const Job& job, Operation operation, const Values& x, const Values& y,
                         void* out) {
  const int64_t count = element_count(x.shape);
  if (count == 0) return;
  const Values left = in_job_type(job, x);
  const Values right = in_job_type(job, y);
  const Walk walk(left, right);
  const int64_t lines = count / walk.axes[0].size;
  visit_type(job.dtype, [&]<class T>(T) {
    const int64_t packs = ceil_div(walk.axes[0].size, Pack<T>::kCount);
    job.queue.launch(combine_elements<T>, threads_for(lines * packs), walk, operation, left.source,
                     right.source, static_cast<T*>(out), lines);
  });
}

inline Values combined(const Job& job, Operation operation, const Values& x, const Values& y) {
  Values out = new_values(job, job.dtype, x.shape);
  combine_into(job, operation, x, y, out.source.data);
  return out;
}

}  // namespace oarlock::gpu::elementwise
