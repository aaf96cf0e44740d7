// What every traversal is told about the result that it makes.
#pragma once

#include <optional>
#include <string_view>

#include "backends/cpu/elementwise/micro_kernels.h"
#include "core/numbers.h"

namespace oarlock::cpu::elementwise {

struct Job {
  const ElementwiseKernels* kernels;
  std::string_view who;
  Operation operation;
  Traversal traversal;
  DType dtype;
  Dims shape;
  /// The caller's array for the result, already checked.
  std::optional<AnyArray> out{};
  /// If not, the traversal checks each stretch of indices while it has them in cache.
  bool is_checked = true;
  /// Whether the result may share an operand's indices, as a step of a gradient may.
  bool may_borrow = false;

  /// Throws Disorder if the check is still to do, and fails.
  void check(const sparse::Compressed& pattern, const sparse::Cut& from,
             const sparse::Cut& to) const;
};

/// An index was out of order or out of range. A full check tells which.
struct Disorder {};

inline void Job::check(const sparse::Compressed& pattern, const sparse::Cut& from,
                       const sparse::Cut& to) const {
  if (!is_checked && !kernels->is_orderly(pattern, from, to)) throw Disorder{};
}

/// How many elements go through scratch at a time. A few such arrays fit in the first cache.
inline constexpr int kStretch = 2048;

/// How many tasks of this many bytes fill a huge page. A thread takes that many in a row, so as not
/// to wait for another's first touch.
constexpr int64_t tasks_per_page(int64_t bytes) {
  return (int64_t{2} << 20) / std::max<int64_t>(bytes, 1) + 1;
}

/// Writes x op y to `out`, by way of `scratch` if it has gaps. That may hold x or y.
inline void combine_into(const Strip& out, Combine combine, Numbers x, Numbers y, int64_t count,
                         void* scratch) {
  void* to = out.writable();
  combine(out.step == 1 ? to : scratch, x, y, count);
  if (out.step != 1) scatter(scratch, count, out.dtype, to, out.step);
}

}  // namespace oarlock::cpu::elementwise
