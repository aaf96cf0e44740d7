// Any mix of numbers, dense arrays and sparse arrays, by one method: each sparse operand becomes a
// sorted list of keys, which give the result's places, and each place then looks up its values.
#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "kernels.h"
#include "multiply_source.h"
#include "runtime.h"

namespace opencl {
namespace {

// The kernels count with atomics of 32 bits.
constexpr int32_t kMostEntries = std::numeric_limits<int32_t>::max();

/// The places that the result may store. Each is `width` cells: one, or a row-sparse array's row.
struct Grid {
  cl_long rows = 1, columns = 1, width = 1, by_columns = 0;
};

/// A sparse one's key is row * columns + column, where a size of 1 broadcasts.
struct Operand {
  cl_long rows = 1, columns = 1, entries = 0, entry_stride = 1;
  /// From a cell of the result to a value, beside what the key finds.
  Layout layout{};
};

struct Factor {
  Operand operand;
  Elements values;
  /// Sorted (key, entry), or null if it is dense.
  cl_mem pairs = nullptr;
};

bool is_sparse(const OarlockArgument& array) {
  return array.kind == OARLOCK_CSR || array.kind == OARLOCK_CSC || array.kind == OARLOCK_ROW_SPARSE;
}

class Multiplication {
 public:
  explicit Multiplication(const Call& call)
      : call_(call), program_(kMultiplySource, call), out_(call.raw_output("out")) {
    double cells = 1;
    for (int axis = 0; axis < out_.ndim; ++axis) {
      cells *= static_cast<double>(out_.shape[axis]);
      if (cells > 0x1p62) fail("the result has over 2^62 cells, which is this device's limit");
      if (out_.kind == OARLOCK_ROW_SPARSE) {
        (axis == 0 ? grid_.rows : grid_.width) *= out_.shape[axis];
      } else {
        (axis + 1 < out_.ndim ? grid_.rows : grid_.columns) *= out_.shape[axis];
      }
    }
    grid_.by_columns = out_.kind == OARLOCK_CSC ? 1 : 0;
  }

  void run() {
    const Factor a = read_factor(call_.raw_input("a"));
    const Factor b = read_factor(call_.raw_input("b"));
    cl_mem places = nullptr;
    if (is_sparse(out_)) {
      const bool a_leads = b.pairs == nullptr || (a.pairs != nullptr && spread(a) <= spread(b));
      places = a_leads ? write_pattern(a, b) : write_pattern(b, a);
    }
    const AnyView values(out_.parts[out_.num_parts - 1]);
    program_.launch("write_values", values.size(), grid_, places, a.operand, a.pairs, a.values,
                    b.operand, b.pairs, b.values, values);
  }

 private:
  Factor read_factor(const OarlockArgument& array) {
    const AnyView values(array.parts[array.num_parts - 1]);
    Factor factor{{}, values};
    Operand& operand = factor.operand;
    operand.layout.rank = out_.ndim;
    for (int axis = 0; axis < out_.ndim; ++axis) {
      const int own = axis - (out_.ndim - array.ndim);
      const bool is_keyed = array.kind == OARLOCK_ROW_SPARSE ? own == 0 : is_sparse(array);
      operand.layout.shape[axis] = out_.shape[axis];
      if (own >= 0 && !is_keyed && array.shape[own] != 1) {
        operand.layout.strides[axis] = values.stride(own);
      }
    }
    if (array.kind == OARLOCK_NUMBER) {
      const View<int8_t> copy = call_.scratch<int8_t>(values.dtype().bytes());
      write(values.handle(), copy.size(), copy, 0, call_.stream());
      factor.values = {copy, values.dtype()};
    }
    if (!is_sparse(array)) return factor;

    operand.entries = values.shape(0);
    operand.entry_stride = values.stride(0);
    const bool is_row = array.ndim == 1 && out_.kind != OARLOCK_ROW_SPARSE;
    if (!is_row) operand.rows = array.shape[0];
    if (is_row || array.kind != OARLOCK_ROW_SPARSE) operand.columns = array.shape[array.ndim - 1];
    factor.pairs = sorted_pairs(array, operand);
    return factor;
  }

  cl_mem sorted_pairs(const OarlockArgument& array, const Operand& operand) {
    const AnyView offsets(array.parts[0]);
    const AnyView indices(array.parts[1]);
    const bool is_csr = array.kind == OARLOCK_CSR;
    const int64_t limit = array.shape[is_csr ? array.ndim - 1 : 0];
    require_countable(std::max(offsets.size(), indices.size()));
    has_wide_indices_ |= indices.dtype() == kInt64 || offsets.dtype() == kInt64;

    std::array faults{kMostEntries, kMostEntries};
    const View<int32_t> flags = counters(faults);
    cl_mem pairs = scratch<int64_t>(call_, 2 * operand.entries);
    program_.launch("check_offsets", offsets.size(), operand.entries, offsets, flags.handle());
    program_.launch("list_entries", operand.entries, offsets.size() - 1, limit,
                    is_csr ? operand.columns : 1, array.kind == OARLOCK_CSC ? operand.columns : 1,
                    offsets, indices, pairs, flags.handle());
    read(flags, 0, sizeof(faults), faults.data(), call_.stream());
    if (faults[0] != kMostEntries) {
      fail(array.name, "'s offsets[", faults[0], "] is ", integer_at(offsets, faults[0]),
           ", but they must rise from 0 to the number of entries, which is ", operand.entries);
    }
    if (const char* what = is_csr ? "columns" : "rows"; faults[1] != kMostEntries) {
      fail(array.name, "'s ", what, "[", faults[1], "] is ", integer_at(indices, faults[1]),
           ", but ", array.name, " has ", limit, " ", what);
    }
    sort(pairs, operand.entries);
    return pairs;
  }

  /// Allocates the result, and returns its places in order.
  cl_mem write_pattern(const Factor& leader, const Factor& other) {
    const int64_t candidates = spread(leader);
    require_countable(candidates);
    std::array found{0};
    const View<int32_t> counter = counters(found);
    cl_mem places = scratch<int64_t>(call_, 2 * candidates);
    program_.launch("find_places", candidates, grid_, leader.operand, leader.pairs, other.operand,
                    other.pairs, places, counter.handle());
    read(counter, 0, sizeof(found), found.data(), call_.stream());
    sort(places, found[0]);

    const int64_t length = out_.kind == OARLOCK_CSR ? grid_.columns : grid_.rows;
    const bool is_wide = has_wide_indices_ || std::max(grid_.rows, grid_.columns) > kMostEntries;
    call_.allocate_sparse("out", is_wide ? kInt64 : kInt32, found[0]);
    const AnyView offsets(out_.parts[0]);
    program_.launch("write_indices", found[0], length, places, AnyView(out_.parts[1]));
    program_.launch("write_offsets", offsets.size(), length, found[0], places, offsets);
    return places;
  }

  /// How many places its entries broadcast to, or some number too large to count.
  [[nodiscard]] int64_t spread(const Factor& factor) const {
    const Operand& own = factor.operand;
    const int64_t copies =
        (own.rows == 1 ? grid_.rows : 1) * (own.columns == 1 ? grid_.columns : 1);
    return own.entries * std::min<int64_t>(copies, kMostEntries);
  }

  void sort(cl_mem pairs, int64_t count) const {
    for (int64_t size = 2; size / 2 < count; size *= 2) {
      program_.launch("sort_step", count, size - 1, pairs);
      for (int64_t flip = size / 4; flip > 0; flip /= 2) {
        program_.launch("sort_step", count, flip, pairs);
      }
    }
  }

  template <size_t kCount>
  [[nodiscard]] View<int32_t> counters(const std::array<int32_t, kCount>& start) const {
    const View<int32_t> made = call_.scratch<int32_t>(kCount);
    write(start.data(), sizeof(start), made, 0, call_.stream());
    return made;
  }

  [[nodiscard]] std::string integer_at(const AnyView& view, int64_t place) const {
    std::string text;
    dispatch<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
        view.dtype(), [&]<class T>() {
          T value = 0;
          read(view, place * view.dtype().bytes(), sizeof(T), &value, call_.stream());
          text = std::to_string(value);
        });
    return text;
  }

  static void require_countable(int64_t entries) {
    if (entries < kMostEntries) return;
    fail("an array has ", entries, " entries or more, above this device's limit of 2^31 - 2");
  }

  const Call& call_;
  Program program_;
  const OarlockArgument& out_;
  Grid grid_;
  bool has_wide_indices_ = false;
};

}  // namespace

void multiply(const Call& call) {
  Multiplication(call).run();
}

}  // namespace opencl
