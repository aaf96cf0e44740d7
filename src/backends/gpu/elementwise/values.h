// Views of elements on the device. Sparse and gathered ones look dense through a table.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/gpu/elementwise/lines.h"

namespace oarlock::gpu::elementwise {

/// Which of 64 neighbouring cells a sparse array stores.
struct alignas(16) DirectoryWord {
  static constexpr int kCells = 64;

  uint64_t stored;
  /// The entry after their last.
  int64_t end;
};

/// Where an element is, or how far it is to the next one.
struct Place {
  OARLOCK_ANYWHERE Place operator+(Place step) const {
    return {offset + step.offset, key + step.key};
  }
  OARLOCK_ANYWHERE Place operator*(int64_t steps) const { return {offset * steps, key * steps}; }
  bool operator==(const Place&) const = default;

  int64_t offset = 0;
  int64_t key = 0;
};

/// A place's key gives an entry, by the directory or else by the picks, and its offset counts from
/// that entry. An absent entry reads as zeros. In a plain array every key is 0.
struct Source {
  /// Counted in elements from `data`, or kAbsent.
  [[nodiscard]] OARLOCK_DEVICE int64_t locate(const Place& place) const {
    if (directory == nullptr) {
      const int64_t entry = picks[place.key];
      return entry == kAbsent ? kAbsent : entry * entry_stride + place.offset;
    }
    const DirectoryWord word = word_from(place.key);
    if ((word.stored & 1) == 0) return kAbsent;
    return (word.end - __popcll(word.stored)) * entry_stride + place.offset;
  }

  /// The rest of the word that has this key.
  [[nodiscard]] OARLOCK_DEVICE DirectoryWord word_from(uint64_t key) const {
    const DirectoryWord word = directory[key / DirectoryWord::kCells];
    return {word.stored >> key % DirectoryWord::kCells, word.end};
  }

  [[nodiscard]] bool has_table() const { return directory != nullptr || picks.data != nullptr; }

  void* data = nullptr;
  DType dtype{};
  Indices picks{};
  const DirectoryWord* directory = nullptr;
  int64_t entry_stride = 1;
};

/// Of the axes from `first` on.
inline int64_t element_count(const Shape& shape, size_t first = 0) {
  int64_t count = 1;
  for (size_t axis = shape.size(); axis > first; --axis) {
    if (shape[axis - 1] == 0) return 0;
  }
  for (size_t axis = first; axis < shape.size(); ++axis) {
    count = times(count, shape[axis]);
  }
  return count;
}

inline Shape with_first_size(Shape shape, int64_t size) {
  shape[0] = size;
  return shape;
}

struct Values {
  [[nodiscard]] bool is_row_major() const {
    int64_t stride = 1;
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      if (shape[axis] != 1 && steps[axis].offset != stride) return false;
    }
    return !source.has_table();
  }

  Source source;
  Shape shape;
  std::vector<Place> steps;
};

inline Values row_major(void* data, DType dtype, const Shape& shape) {
  Values values{{data, dtype}, shape, std::vector<Place>(shape.size())};
  int64_t stride = element_count(shape) == 0 ? 0 : 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    values.steps[axis].offset = stride;
  }
  return values;
}

inline Values new_values(const Call& call, DType dtype, const Shape& shape) {
  return row_major(call.room(dtype, element_count(shape)), dtype, shape);
}

inline Values values_of(const OarlockTensor& tensor) {
  Values values{{tensor.data, AnyView(tensor).dtype()}, AnyView(tensor).shape(), {}};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    values.steps.push_back({tensor.strides[axis]});
  }
  return values;
}

/// Leading sizes of 1 may also be dropped.
inline Values broadcast(const Values& values, const Shape& shape) {
  Values repeated{values.source, shape, std::vector<Place>(shape.size())};
  for (size_t back = 1; back <= std::min(shape.size(), values.shape.size()); ++back) {
    const size_t own = values.shape.size() - back;
    if (values.shape[own] != 1) repeated.steps[shape.size() - back] = values.steps[own];
  }
  return repeated;
}

/// `count` of the rows of values that have no table.
inline Values picked_rows(Values values, Indices rows, int64_t count) {
  values.source.picks = rows;
  values.source.entry_stride = values.steps[0].offset;
  values.shape[0] = count;
  values.steps[0] = {0, 1};
  return values;
}

/// The elements at a row-major list of places.
inline Values picked_elements(const Source& source, Indices places, const Shape& shape) {
  Values values = row_major(source.data, source.dtype, shape);
  values.source.picks = places;
  for (Place& step : values.steps) {
    step = {0, step.offset};
  }
  return values;
}

}  // namespace oarlock::gpu::elementwise
