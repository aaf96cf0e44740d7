#include "ops/edge_attention/problem.h"

#include <algorithm>
#include <cmath>

#include "base/message.h"
#include "base/parallel.h"
#include "core/integers.h"
#include "core/numbers.h"

namespace oarlock::graphs {
namespace {

constexpr int64_t kEdgesPerTask = 2048;

/// Returns whether all that are kept are below `limit`.
bool narrow_ends(const int64_t* ends, const int64_t* kept, int64_t count, int64_t limit,
                 int32_t if_left_out, int32_t* to) {
  uint64_t outside = 0;
  for (int64_t edge = 0; edge < count; ++edge) {
    const auto end = static_cast<uint64_t>(ends[edge]);
    const auto counts = static_cast<uint64_t>(kept[edge]);
    outside |= counts & (end | (static_cast<uint64_t>(limit - 1) - end));
    to[edge] = static_cast<int32_t>((counts & end) | (~counts & if_left_out));
  }
  return outside >> 63 == 0;
}

}  // namespace

Geometry::Geometry(const Call& call)
    : targets(call.size("Nq")),
      sources(call.size("Nk")),
      edges(call.size("E")),
      heads(call.size("H")),
      head_size(call.size("D")),
      value_size(call.size("Dv")),
      features(call.has("edge_features") ? call.size("F") : 0),
      is_additive(call.has("score_vector")),
      scale(call.attribute<double>("scale").value_or(
          is_additive ? 1 : 1 / std::sqrt(std::max<int64_t>(head_size, 1)))),
      negative_slope(call.attribute<double>("negative_slope").value_or(0)) {}

Edges::Edges(const Call& call)
    : sources(kInt32, {call.size("E")}), targets(kInt32, {call.size("E")}) {
  const TensorView& index = call.input("edge_index");
  const TensorView* mask = call.optional_input("edge_mask");
  const std::array limits{call.size("Nk"), call.size("Nq")};
  const int threads = threads_for(4 * static_cast<double>(sources.size()));
  parallel_parts(sources.size(), kEdgesPerTask, threads, [&](int64_t first, int64_t end) {
    const int64_t count = end - first;
    // All the bits of an edge that counts are set.
    std::vector<int64_t> kept(count, -1);
    if (mask != nullptr) {
      convert(Strip(*mask).from(first), count, kInt64, kept.data());
      std::ranges::transform(kept, kept.begin(), [](int64_t flag) { return flag != 0 ? -1 : 0; });
    }
    std::vector<int64_t> scratch(count);
    for (const int side : {0, 1}) {
      const auto* ends = static_cast<const int64_t*>(
          plain_or_converted(matrix_row(index, side).from(first), count, kInt64, scratch.data()));
      const int64_t limit = limits[side];
      int32_t* to = (side == 0 ? sources : targets).data<int32_t>() + first;
      if (narrow_ends(ends, kept.data(), count, limit, static_cast<int32_t>(side * limit), to)) {
        continue;
      }
      int64_t edge = 0;
      while (edge + 1 < count && (kept[edge] == 0 || (ends[edge] >= 0 && ends[edge] < limit))) {
        ++edge;
      }
      fail(call.op.name, "edge_index[", side, ", ", first + edge, "] is ", ends[edge],
           ", but there are ", limit, side == 0 ? " source" : " target", " nodes");
    }
  });
}

}  // namespace oarlock::graphs
