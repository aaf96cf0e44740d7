#include "core/sparse/checks.h"

#include <array>
#include <atomic>

#include "base/message.h"
#include "base/parallel.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/sparse/indices.h"

namespace oarlock::sparse {
namespace {

constexpr int64_t kCheckedPerTask = 1 << 14;

const char* indices_name(const AnyArray& array) {
  return array.storage() == Storage::kCsr ? "columns" : "rows";
}

bool holds_numbers(DType dtype) {
  if (dtype.is_integer()) return dtype.bits >= 8 && dtype.bits <= 64;
  return dtype == kBool || real_type(dtype) == kFloat32 || real_type(dtype) == kFloat64;
}

void check_index_part(const Subject& subject, std::string_view part, const TensorView& view,
                      Device device) {
  if (!view.dtype().is_integer()) {
    fail<TypeError>(subject.who, part_name(subject, part), " is ", view.dtype(),
                    ", but must hold integers");
  }
  if (view.rank() != 1) {
    fail(subject.who, part_name(subject, part), " has the shape ", view.shape(),
         ", but must have one dimension");
  }
  if (view.device() != device) {
    fail<DeviceError>(subject.who, part_name(subject, part), " is on ", view.device(),
                      ", but the values are on ", device);
  }
}

void check_shape(const Subject& subject, const AnyArray& array) {
  const Dims& shape = array.shape();
  const int fewest = array.storage() == Storage::kCsc ? 2 : 1;
  const int most = array.storage() == Storage::kRowSparse ? kMaxRank : 2;
  if (shape.size() < fewest || shape.size() > most) {
    fail(subject.who, part_name(subject, "shape"), " is ", shape, ", but a ",
         storage_name(array.storage()), " array has ",
         fewest == most ? concat(most) : concat("from ", fewest, " to ", most), " dimensions");
  }
  if (*std::min_element(shape.begin(), shape.end()) < 0) {
    fail(subject.who, part_name(subject, "shape"), " is ", shape, ", but no size may be negative");
  }
}

/// The first place below `count` for which `fault` is negative, or -1.
template <class Fault>
int64_t first_fault(int64_t count, Fault fault) {
  std::atomic<bool> found{false};
  const int threads = threads_for(static_cast<double>(count));
  parallel_parts(count, kCheckedPerTask, threads, [&](int64_t first, int64_t end) {
    decltype(fault(0)) all = 0;
    for (int64_t place = first; place < end; ++place) {
      all |= fault(place);
    }
    if (all < 0) found = true;
  });
  for (int64_t place = 0; found && place < count; ++place) {
    if (fault(place) < 0) return place;
  }
  return -1;
}

Elements plain_indices(const Subject& subject, std::string_view part, const Elements& view) {
  const bool is_narrow = view.dtype().bits < 32 || view.dtype() == kInt32;
  const DType dtype = is_narrow ? kInt32 : kInt64;
  if (view.dtype() == dtype && (view.size() <= 1 || view.strides()[0] == 1)) {
    return view.with_layout(view.shape(), {1});
  }
  const Tensor copy = converted(view, dtype);
  if (view.dtype() != dtype_of<uint64_t>()) return copy;
  // Later checks would quote these as negative numbers, which the caller never gave.
  const auto* data = reinterpret_cast<const int64_t*>(copy.bytes());
  const int64_t place = first_fault(copy.size(), [data](int64_t k) { return data[k]; });
  if (place < 0) return copy;
  fail(subject.who, part_name(subject, part), "[", place, "] is ",
       static_cast<uint64_t>(data[place]), ", but must be below 2^63");
}

/// Negative if b is, or if it is above a, which must not be negative.
template <class Index>
Index unless_within(Index a, Index b) {
  using Word = std::make_unsigned_t<Index>;
  return b | static_cast<Index>(static_cast<Word>(a) - static_cast<Word>(b));
}

void check_range(const Subject& subject, std::string_view part, const TensorView& view,
                 int64_t limit, std::string_view what) {
  const Indices indices(view);
  const int64_t place = indices.visit([&]<class Index>(const Index* data) {
    const auto most =
        static_cast<Index>(std::min<int64_t>(limit - 1, std::numeric_limits<Index>::max()));
    return first_fault(view.size(), [=](int64_t k) { return unless_within(most, data[k]); });
  });
  if (place < 0) return;
  fail(subject.who, part_name(subject, part), "[", place, "] is ", indices[place], ", but ",
       subject.name.empty() ? "the array" : subject.name, " has ", limit, " ", what);
}

void check_offsets(const Subject& subject, const Compressed& pattern) {
  const std::string name = part_name(subject, "offsets");
  const Indices& offsets = pattern.offsets;
  if (offsets[0] != 0) fail(subject.who, name, "[0] is ", offsets[0], ", but must be 0");
  const int64_t row = offsets.visit([&](const auto* data) {
    return first_fault(pattern.rows, [data](int64_t k) {
      return data[k + 1] | unless_within(data[k + 1], data[k]);
    });
  });
  if (row >= 0) {
    fail(subject.who, name, "[", row + 1, "] is ", offsets[row + 1],
         ", but must not fall below the one before, which is ", offsets[row]);
  }
  if (offsets[pattern.rows] != pattern.entries) {
    fail(subject.who, name, "[", pattern.rows, "] is ", offsets[pattern.rows],
         ", but must be the number of entries, which is ", pattern.entries);
  }
}

bool is_orderly(const Compressed& pattern) {
  std::atomic<bool> orderly{true};
  const int64_t work = pattern.weight(pattern.rows);
  const int threads = threads_for(static_cast<double>(work));
  parallel_parts(work, kCheckedPerTask, threads, [&](int64_t first, int64_t end) {
    if (!orderly) return;
    const Cut from = cut_at(pattern, first);
    if (!is_orderly(pattern, from, cut_at(pattern, end, from))) orderly = false;
  });
  return orderly;
}

}  // namespace

std::string part_name(const Subject& subject, std::string_view part) {
  return subject.name.empty() ? std::string(part) : concat(subject.name, "'s ", part);
}

std::string_view storage_name(Storage storage) {
  constexpr std::array<std::string_view, 4> kNames{"dense", "CSR", "CSC", "row-sparse"};
  return kNames.at(static_cast<size_t>(storage));
}

void check_parts(const Subject& subject, const AnyArray& array) {
  const Elements& values = array.values();
  if (!holds_numbers(values.dtype())) {
    fail<TypeError>(subject.who, subject.name.empty() ? "values" : subject.name, " is ",
                    values.dtype(),
                    ", but must be float32, float64, complex64, complex128, integers or booleans");
  }
  if (!array.is_sparse()) return;
  check_shape(subject, array);
  check_index_part(subject, indices_name(array), array.indices(), values.device());
  const Dims& shape = array.shape();
  const bool is_compressed = array.storage() != Storage::kRowSparse;
  const Dims wanted = array.indices().shape() + shape.slice(1, is_compressed ? 1 : shape.size());
  if (values.shape() != wanted) {
    fail(subject.who, part_name(subject, "values"), " has the shape ", values.shape(),
         ", but must have ", wanted, ", as ", indices_name(array), " has ", wanted[0],
         " entries and the shape is ", shape);
  }
  if (!is_compressed) return;
  check_index_part(subject, "offsets", array.offsets(), values.device());
  const bool by_columns = array.storage() == Storage::kCsc;
  const int64_t lines = by_columns ? shape[1] : shape.size() == 1 ? 1 : shape[0];
  if (array.offsets().size() - 1 != lines) {
    fail(subject.who, part_name(subject, "offsets"), " has ", array.offsets().size(),
         " entries, but must have one more than the ", lines, by_columns ? " columns" : " rows");
  }
}

AnyArray with_checked_offsets(const Subject& subject, const AnyArray& array) {
  if (!array.is_sparse()) return array;
  const bool is_compressed = array.storage() != Storage::kRowSparse;
  const Elements indices = plain_indices(subject, indices_name(array), array.indices());
  const Elements offsets =
      is_compressed ? plain_indices(subject, "offsets", array.offsets()) : indices;
  AnyArray plain(array.storage(), offsets, indices, array.values(), array.shape());
  if (is_compressed) check_offsets(subject, Compressed(plain));
  return plain;
}

bool check_indices(const Subject& subject, const AnyArray& array) {
  if (!array.is_sparse()) return true;
  const char* name = indices_name(array);
  if (array.storage() == Storage::kRowSparse) {
    check_range(subject, name, array.indices(), array.shape()[0], name);
    return Indices(array.indices()).visit([&](const auto* rows) {
      const int64_t pairs = std::max<int64_t>(array.indices().size() - 1, 0);
      return first_fault(pairs, [rows](int64_t k) { return ~(rows[k] - rows[k + 1]); }) < 0;
    });
  }
  const Compressed pattern(array);
  if (is_orderly(pattern)) return true;
  check_range(subject, name, array.indices(), pattern.columns, name);
  return false;
}

AnyArray checked(const Subject& subject, const AnyArray& array, bool* is_in_order) {
  check_parts(subject, array);
  if (const Device device = array.values().device(); !device.is_cpu()) {
    fail<DeviceError>(subject.who, part_name(subject, "values"), " is on ", device,
                      ", but must be on the CPU");
  }
  AnyArray plain = with_checked_offsets(subject, array);
  const bool in_order = check_indices(subject, plain);
  if (is_in_order != nullptr) *is_in_order = in_order;
  return plain;
}

Elements checked_coordinates(const Subject& subject, std::string_view part, const TensorView& view,
                             int64_t limit, std::string_view what) {
  check_index_part(subject, part, view, Device{});
  Elements plain = plain_indices(subject, part, view);
  check_range(subject, part, plain, limit, what);
  return plain;
}

}  // namespace oarlock::sparse
