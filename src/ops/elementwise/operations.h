// The element-wise operations, and which entries their results have.
#pragma once

#include <array>

#include "core/call.h"

namespace oarlock::elementwise {

/// The last two are steps inside kernels: the first operand, and the bitwise or.
enum class Operation { kAdd, kSubtract, kMultiply, kDivide, kFirst, kEither };

/// In that order, each operator and its backward operator.
inline constexpr std::array<std::array<const char*, 2>, 4> kNames{
    {{"add", "add_backward"},
     {"subtract", "subtract_backward"},
     {"multiply", "multiply_backward"},
     {"divide", "divide_backward"}}};

inline Operation operation_of(const Call& call) {
  int place = 0;
  while (!call.op.name.starts_with(kNames.at(place)[0])) {
    ++place;
  }
  return static_cast<Operation>(place);
}

enum class Traversal { kIntoDense, kKeepPattern, kUnion, kIntersection };

inline Traversal traversal_of(Operation operation, const AnyArray& a, const AnyArray& b) {
  using enum Traversal;
  const bool both = a.is_sparse() && b.is_sparse();
  if (operation == Operation::kDivide) {
    return a.is_sparse() && !b.is_sparse() ? kKeepPattern : kIntoDense;
  }
  if (operation != Operation::kMultiply) return both ? kUnion : kIntoDense;
  if (both) return kIntersection;
  return a.is_sparse() || b.is_sparse() ? kKeepPattern : kIntoDense;
}

/// That of a sparse result of this rank.
inline Storage sparse_storage(const AnyArray& a, const AnyArray& b, int rank) {
  // Under more dimensions, a row-sparse array's rows are no longer the result's.
  const auto own = [rank](const AnyArray& array) {
    const bool is_turned = array.storage() == Storage::kRowSparse && array.shape().size() < rank;
    return is_turned ? Storage::kCsr : array.storage();
  };
  if (!a.is_sparse()) return own(b);
  return !b.is_sparse() || own(a) == own(b) ? own(a) : Storage::kCsr;
}

}  // namespace oarlock::elementwise
