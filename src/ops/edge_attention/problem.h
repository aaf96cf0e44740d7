// What the CPU's kernels for edge_attention share.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "ops/kit/case.h"

namespace oarlock::graphs {

/// A checked call's sizes and numbers.
struct Geometry {
  explicit Geometry(const Call& call);

  int64_t targets;
  int64_t sources;
  int64_t edges;
  int64_t heads;
  int64_t head_size;
  int64_t value_size;
  /// 0 if there are none.
  int64_t features;
  bool is_additive;
  double scale;
  double negative_slope;
};

/// Each edge's two ends, as int32, which have been checked.
struct Edges {
  /// An edge that the mask leaves out gets the source 0, and a target past the last.
  explicit Edges(const Call& call);

  Tensor sources;
  Tensor targets;
};

void reference_forward(Call& call);
void reference_backward(Call& call);
void cases(std::string_view op, DType dtype, const VisitCase& visit);

}  // namespace oarlock::graphs
