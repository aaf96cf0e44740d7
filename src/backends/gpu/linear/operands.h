// Bringing arrays into the form that the product reads.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/gpu/linear/matrix.h"
#include "backends/gpu/queue.h"

namespace oarlock::gpu::linear {

/// Where a step puts what it makes: in the call's scratch, or in memory that outlasts the call.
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
  [[nodiscard]] Matrix matrix(Format format, int64_t rows, int64_t columns, int terms = 1) const;

 private:
  [[nodiscard]] void* allocate(int64_t count, int64_t bytes_each) const;

  const Call& call_;
  std::vector<std::shared_ptr<void>>* keeper_;
};

/// The rows of [..., columns]. They are copied only if they are not evenly spaced.
Matrix matrix_of(const Call& call, const AnyView& view);

/// The matrix itself if it has packs and that format. Otherwise a copy, padded with zeros.
Matrix with_packs(const Memory& memory, const Matrix& matrix, Format format);

}  // namespace oarlock::gpu::linear
