// A work item for each query, with softmax taken online along the pattern's runs of keys.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "runtime.h"

namespace opencl {
namespace {

struct Geometry {
  cl_long heads, kv_heads, queries, keys, head_size, value_size;
  /// From one batch item's pattern to the next, and from one head's, counted in heads.
  cl_long batch_step, head_step;
};

constexpr const char* kAttentionSource = R"(
typedef struct {
  long heads, kv_heads, queries, keys, head_size, value_size, batch_step, head_step;
} Geometry;

kernel void attend(long rows, Geometry g, double scale, TENSOR(q), TENSOR(k), TENSOR(v),
                   TENSOR(offsets), TENSOR(runs), TENSOR(mask), global double* all_sums,
                   TENSOR(out), TENSOR(lse)) {
  const long row = get_global_id(0);
  if (row >= rows) return;
  const long query = row % g.queries, head = row / g.queries % g.heads;
  const long batch = row / g.queries / g.heads;
  const long first_key = (batch * g.kv_heads + head / (g.heads / g.kv_heads)) * g.keys;
  const long line = (batch * g.batch_step + head * g.head_step) * g.queries + query;

  global double* sums = all_sums + row * g.value_size;
  for (long d = 0; d < g.value_size; ++d) sums[d] = 0;
  double top = -DBL_MAX, total = 0;
  for (long run = get_whole(AT(offsets), line); run < get_whole(AT(offsets), line + 1); ++run) {
    const long start = get_whole(AT(runs), 3 * run), step = get_whole(AT(runs), 3 * run + 2);
    const long end = start + step * get_whole(AT(runs), 3 * run + 1);
    for (long key = start; key < end; key += step) {
      if (mask_type != 0 && get_whole(AT(mask), batch * g.keys + key) == 0) continue;
      double score = 0;
      for (long d = 0; d < g.head_size; ++d) {
        score += get_real(AT(q), row * g.head_size + d) *
                 get_real(AT(k), (first_key + key) * g.head_size + d);
      }
      score *= scale;
      const double fade = score > top ? exp(top - score) : 1;
      top = fmax(top, score);
      const double weight = exp(score - top);
      total = total * fade + weight;
      for (long d = 0; d < g.value_size; ++d) {
        sums[d] = sums[d] * fade + weight * get_real(AT(v), (first_key + key) * g.value_size + d);
      }
    }
  }
  for (long d = 0; d < g.value_size; ++d) {
    set_real(AT(out), row * g.value_size + d, total == 0 ? sums[d] : sums[d] / total);
  }
  set_real(AT(lse), row, top + log(total));
}
)";

}  // namespace

void attention(const Call& call) {
  const AnyView q = call.input("q");
  const AnyView v = call.input("v");
  const AnyView out = call.output("out");
  const AnyView lse = call.output("lse");
  const OarlockArgument& pattern = call.raw_input("pattern");
  const int64_t own_heads = pattern.ndim > 2 ? pattern.shape[pattern.ndim - 3] : 1;
  const int64_t own_batch = pattern.ndim > 3 ? pattern.shape[0] : 1;
  const Geometry geometry{.heads = q.shape(1),
                          .kv_heads = v.shape(1),
                          .queries = q.shape(2),
                          .keys = v.shape(2),
                          .head_size = q.shape(3),
                          .value_size = v.shape(3),
                          .batch_step = own_batch > 1 ? own_heads : 0,
                          .head_step = own_heads > 1 ? 1 : 0};
  const double scale = call.has("scale") ? call.attribute<double>("scale")
                                         : 1 / std::sqrt(std::max<int64_t>(q.shape(3), 1));
  Program(kAttentionSource, call)
      .launch("attend", lse.size(), geometry, scale, q, call.input("k"), v,
              AnyView(pattern.parts[0]), AnyView(pattern.parts[1]),
              call.has("key_mask") ? call.input("key_mask") : Elements(),
              scratch<double>(call, out.size()), out, lse);
}

}  // namespace opencl
