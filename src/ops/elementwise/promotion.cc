#include "ops/elementwise/promotion.h"

#include <algorithm>
#include <utility>

#include "base/message.h"
#include "core/integers.h"
#include "core/numbers.h"

namespace oarlock::elementwise {
namespace {

/// Booleans, integers, floats and complex numbers each hold the ones before.
int category(DType dtype) {
  if (dtype == kBool) return 0;
  if (dtype.is_integer()) return 1;
  return is_complex(dtype) ? 3 : 2;
}

DType with_bits(DType::Kind kind, int bits) {
  return {kind, static_cast<uint8_t>(bits)};
}

/// The smallest type that holds both, as nearly as any does.
DType common_dtype(DType low, DType high) {
  if (category(low) > category(high)) std::swap(low, high);
  if (low == kBool) return high;
  if (is_inexact(high)) {
    const int needed = low.is_integer() ? (low.bits <= 16 ? 32 : 64) : real_type(low).bits;
    return with_bits(high.kind, std::max<int>(high.bits, is_complex(high) ? 2 * needed : needed));
  }
  if (low.kind == high.kind) return with_bits(high.kind, std::max(low.bits, high.bits));
  if (high.kind == DType::Kind::kUInt) std::swap(low, high);
  if (low.bits == 64) return kFloat64;
  return with_bits(DType::Kind::kInt, std::max<int>(high.bits, 2 * low.bits));
}

/// A number brings its category, but not its precision.
DType with_number(DType dtype, DType number) {
  if (category(number) <= category(dtype)) return dtype;
  if (dtype == kFloat32) return kComplex64;
  return number.is_integer() ? kInt64 : number;
}

void check_fits(std::string_view who, const char* name, const AnyArray& operand, DType dtype) {
  if (!operand.is_number() || !operand.dtype().is_integer() || !dtype.is_integer()) return;
  visit_integers(operand.values(), [&](const auto* number) {
    visit_integer_type(dtype, [&]<class T>(T) {
      if (std::in_range<T>(*number)) return;
      fail(who, name, " is ", *number, ", but must fit in the result's type, which is ", dtype);
    });
  });
}

}  // namespace

DType result_dtype(std::string_view who, Operation operation, const AnyArray& a,
                   const AnyArray& b) {
  DType dtype = common_dtype(a.is_number() ? kBool : a.dtype(), b.is_number() ? kBool : b.dtype());
  for (const AnyArray* operand : {&a, &b}) {
    if (operand->is_number()) dtype = with_number(dtype, operand->dtype());
  }
  if (is_inexact(dtype)) return dtype;
  if (operation == Operation::kDivide) return kFloat64;
  if (dtype.bits < 64) dtype = common_dtype(dtype, kInt32);
  check_fits(who, "a", a, dtype);
  check_fits(who, "b", b, dtype);
  return dtype;
}

DType backward_dtype(DType result, const AnyArray& grad) {
  const DType dtype =
      grad.is_number() ? with_number(result, grad.dtype()) : common_dtype(result, grad.dtype());
  return is_inexact(dtype) ? dtype : kFloat64;
}

DType gradient_dtype(DType backward, const AnyArray& operand) {
  if (is_inexact(operand.dtype()) && !operand.is_number()) return operand.dtype();
  return is_complex(operand.dtype()) ? backward : real_type(backward);
}

}  // namespace oarlock::elementwise
