// Reading attention's inputs, on the host.
#pragma once

#include "backends/gpu/any_type.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/call.h"

namespace oarlock::gpu::attention {

template <class T>
Matrices<T> matrices_of(const AnyView& view, int64_t heads) {
  const bool has_columns = view.rank() == 4;
  const int64_t width = has_columns ? view.shape(3) : 1;
  bool is_packed = has_columns && view.stride(3) == 1 && width % Pack<T>::kCount == 0 &&
                   is_aligned(view.handle()) &&
                   (view.shape(2) == 1 || suits_packed_row<T>(view.stride(2)));
  for (int axis = 0; axis < 3; ++axis) {
    is_packed = is_packed && (view.shape(axis) == 1 || view.stride(axis) % Pack<T>::kCount == 0);
  }
  return {.data = static_cast<const T*>(view.handle()),
          .batch_stride = view.stride(0),
          .head_stride = view.stride(1),
          .row_stride = view.stride(2),
          .column_stride = has_columns ? view.stride(3) : 1,
          .group = static_cast<int32_t>(heads / view.shape(1)),
          .width = static_cast<int32_t>(width),
          .is_packed = is_packed,
          .joining = {}};
}

/// A byte for each key, and the steps from one batch item's to the next's.
struct KeyMask {
  const uint8_t* flags = nullptr;
  int64_t stride = 0;
};

inline KeyMask key_mask_of(const Call& call) {
  if (!call.has("key_mask")) return {};
  const AnyView mask = call.input("key_mask");
  const int64_t batch_stride = mask.shape(0) == 1 ? 0 : mask.stride(0);
  if (mask.dtype().bytes() == 1 && mask.stride(1) == 1) {
    return {static_cast<const uint8_t*>(mask.handle()), batch_stride};
  }
  auto* bytes = call.room<uint8_t>(mask.size());
  const void* flags = mask.handle();
  const DType dtype = mask.dtype();
  const int64_t keys = mask.shape(1);
  const int64_t key_stride = mask.stride(1);
  call.for_each(mask.size(), [=] __device__(int64_t place) {
    const int64_t own = place / keys * batch_stride + place % keys * key_stride;
    bytes[place] = load_integer_as<uint64_t>(flags, dtype, own) != 0 ? 1 : 0;
  });
  return {bytes, mask.shape(0) == 1 ? 0 : keys};
}

/// key_range and `causal` together, where they lie.
struct GivenRanges {
  [[nodiscard]] OARLOCK_DEVICE Range of(int64_t batch, int64_t query) const {
    int64_t first = 0;
    int64_t end = is_causal ? keys - (queries - 1 - query) : keys;
    if (data != nullptr) {
      const int64_t place = batch * strides[0] + query * strides[1];
      first = larger(first, load_integer_as<int64_t>(data, dtype, place));
      end = smaller(end, load_integer_as<int64_t>(data, dtype, place + strides[2]));
    }
    if (end <= first) return {0, 0};
    return {static_cast<int32_t>(first), static_cast<int32_t>(end)};
  }

  const void* data;
  DType dtype;
  int64_t strides[3];
  int64_t queries;
  int64_t keys;
  bool is_causal;
};

inline GivenRanges given_ranges_of(const Call& call, bool is_causal) {
  GivenRanges own{nullptr,  kInt32, {}, call.input("q").shape(2), call.input("k").shape(2),
                  is_causal};
  if (!call.has("key_range")) return own;
  const AnyView ranges = call.input("key_range");
  own.data = ranges.handle();
  own.dtype = ranges.dtype();
  for (int axis = 0; axis < 3; ++axis) {
    own.strides[axis] = ranges.shape(axis) > 1 ? ranges.stride(axis) : 0;
  }
  return own;
}

}  // namespace oarlock::gpu::attention
