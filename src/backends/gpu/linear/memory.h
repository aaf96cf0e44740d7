// Room for what a call derives from its arguments.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/gpu/linear/matrix.h"
#include "backends/gpu/queue.h"

namespace oarlock::gpu::linear {

/// The call's scratch or, given a keeper, memory that outlasts the call.
class Memory {
 public:
  explicit Memory(const Call& call, std::vector<std::shared_ptr<void>>* keeper = nullptr)
      : call_(call), keeper_(keeper) {}

  [[nodiscard]] const Call& call() const { return call_; }

  template <class T>
  [[nodiscard]] T* allocate(int64_t count) const {
    return static_cast<T*>(allocate(count, sizeof(T)));
  }

  /// Its columns are rounded up to whole packs, which whoever fills it pads with zeros.
  [[nodiscard]] Matrix matrix(Format format, int64_t rows, int64_t columns, int terms = 1) const {
    const int64_t count = kPackBytes / bytes_of(format);
    const int64_t padded = ceil_div(columns, count) * count;
    void* data = allocate(rows, padded * bytes_of(format) * terms);
    return {data, format, rows, padded, padded, 1, terms, terms == 1 ? 0 : rows * padded};
  }

 private:
  [[nodiscard]] void* allocate(int64_t count, int64_t bytes_each) const {
    if (bytes_each > 0 && count > INT64_MAX / bytes_each) {
      fail<MemoryError>("cannot allocate ", count, " items of ", bytes_each, " bytes");
    }
    const int64_t bytes = count * bytes_each;
    if (bytes == 0) return nullptr;
    if (keeper_ == nullptr) return scratch<uint8_t>(call_, bytes);
    return keeper_->emplace_back(Queue(call_).allocate_lasting(bytes)).get();
  }

  const Call& call_;
  std::vector<std::shared_ptr<void>>* keeper_;
};

}  // namespace oarlock::gpu::linear
