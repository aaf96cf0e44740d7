#pragma once

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

inline at::Tensor leak(const at::Tensor& from, const at::Tensor& signs, double given_slope) {
  TORCH_CHECK(from.sizes() == signs.sizes(), "the shapes differ");
  const at::Tensor plain_from = from.contiguous();
  const at::Tensor plain_signs = signs.contiguous();
  at::Tensor to = at::empty_like(plain_from);
  AT_DISPATCH_FLOATING_TYPES(from.scalar_type(), "leak", [&] {
    const auto* x = plain_signs.data_ptr<scalar_t>();
    const auto* values = plain_from.data_ptr<scalar_t>();
    auto* results = to.data_ptr<scalar_t>();
    at::parallel_for(0, to.numel(), 1 << 15, [=](int64_t first, int64_t end) {
      const auto slope = static_cast<scalar_t>(given_slope);
      for (int64_t i = first; i < end; ++i) {
        results[i] = values[i] * (x[i] > 0 ? 1 : slope);
      }
    });
  });
  return to;
}

inline at::Tensor forward(const at::Tensor& x, double slope) {
  return leak(x, x, slope);
}
