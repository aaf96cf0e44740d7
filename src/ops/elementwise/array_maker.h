// Random arrays of any storage, for cases.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/layout.h"
#include "core/numbers.h"
#include "ops/kit/case.h"

namespace oarlock::elementwise {

struct ArraySetup {
  Storage storage;
  Dims shape;
  double density = 0.5;
  Layout layout = Layout::kRowMajor;
  DType index = kInt32;
  /// With each line backwards, and its last entry twice.
  bool is_disorderly = false;
};

class ArrayMaker {
 public:
  ArrayMaker(Case& made, DType dtype, uint32_t seed) : made_(made), dtype_(dtype), random_(seed) {}

  AnyArray make(const ArraySetup& setup) {
    const Dims& shape = setup.shape;
    if (setup.storage == Storage::kDense) return values(shape, setup.layout);
    const bool by_rows = setup.storage == Storage::kCsr;
    const bool has_lines = setup.storage != Storage::kRowSparse && shape.size() == 2;
    std::vector<int64_t> offsets{0};
    std::vector<int64_t> indices;
    for (int64_t line = 0; line < (has_lines ? shape[by_rows ? 0 : 1] : 1); ++line) {
      for (int64_t index = 0; index < shape[by_rows ? shape.size() - 1 : 0]; ++index) {
        if (random_.fraction() < setup.density) indices.push_back(index);
      }
      if (setup.is_disorderly && std::ssize(indices) > offsets.back()) {
        indices.push_back(indices.back());
        std::reverse(indices.begin() + offsets.back(), indices.end());
      }
      offsets.push_back(std::ssize(indices));
    }
    Dims stored{std::ssize(indices)};
    if (setup.storage == Storage::kRowSparse) stored = stored + shape.slice(1, shape.size());
    return {setup.storage, kept(converted(offsets, setup.index)),
            kept(converted(indices, setup.index)), values(stored, setup.layout), shape};
  }

 private:
  TensorView kept(const Tensor& tensor) { return made_.memory.emplace_back(tensor); }

  /// From 1 up to 2, so that quotients stay near 1 and repeats do not cancel.
  TensorView values(const Dims& shape, Layout layout) {
    return made_.fill(dtype_, shape, layout, [this](int64_t) {
      const double value = 1 + random_.fraction();
      return dtype_.is_integer() ? std::floor(1000 * value) - 1400 : value;
    });
  }

  Case& made_;
  DType dtype_;
  Random random_;
};

}  // namespace oarlock::elementwise
