// Products and sums of sparse arrays.
//
//   const Tensor projected = matmul(counts, components);
//   const Csr scores(sampled_matmul(links, users, items));
//   const Tensor totals = sum(counts, 1);
//
// Storage, types and promotion are those of elementwise.h. An absent entry adds nothing, even
// against NaN. docs/sparse.md has the rest.
#pragma once

#include <cstdint>
#include <optional>

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/sparse.h"

namespace oarlock {

/// a @ b, where one is sparse and the other dense (SpMM). Each is a matrix or a vector.
OARLOCK_API Tensor matmul(const AnyArray& a, const AnyArray& b);

/// a @ b at the entries that s stores (SDDMM). s is [M, N], and its values are not read. a is
/// [M, K] and b is [K, N]. The result has s's storage, and its pattern, put in order.
OARLOCK_API AnyArray sampled_matmul(const AnyArray& s, const TensorView& a, const TensorView& b);

/// Along one axis, which counts from the end if it is negative, or else of everything. Integers
/// add up in 64 bits.
OARLOCK_API Tensor sum(const AnyArray& a, std::optional<int64_t> axis = {});

/// Each has its operand's shape, storage and pattern.
struct ProductGradients {
  AnyArray da;
  AnyArray db;
};

// In these three, `grad` has the result's shape, in any storage.

OARLOCK_API ProductGradients matmul_backward(const AnyArray& grad, const AnyArray& a,
                                             const AnyArray& b);
OARLOCK_API ProductGradients sampled_matmul_backward(const AnyArray& grad, const AnyArray& s,
                                                     const TensorView& a, const TensorView& b);
OARLOCK_API AnyArray sum_backward(const AnyArray& grad, const AnyArray& a,
                                  std::optional<int64_t> axis = {});

}  // namespace oarlock
