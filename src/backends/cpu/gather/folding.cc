#include "backends/cpu/gather/folding.h"

#include "base/parallel.h"
#include "core/layout.h"

namespace oarlock::cpu::gather {
namespace {

constexpr int64_t kNodesAtOnce = 32;
constexpr int64_t kMostNodeLots = 32;

}  // namespace

template <class Visit>
void Folding::for_each_run(int64_t first, int64_t end, const Visit& visit) const {
  while (first < end) {
    int64_t last = first;
    while (last < std::min(end, first + kNodesAtOnce) && lines_.length(last) > 0) {
      ++last;
    }
    if (last > first) visit(first, last);
    first = std::max(last, first + 1);
  }
}

int Folding::threads() const {
  return threads_for(static_cast<double>(lines_.rows) * static_cast<double>(map_.size()) / 8);
}

void Folding::multiply_nodes(const Rows& a, const Rows& b, const Rows& out, Write write) const {
  const int64_t step = a.stride / passes_.dtype.bytes();
  parallel_parts(lines_.rows, 2 * kNodesAtOnce, threads(), [&](int64_t first, int64_t end) {
    for_each_run(first, end, [&](int64_t from, int64_t to) {
      for (int64_t head = 0; head < a.heads; ++head) {
        passes_.kernels.multiply({a.at(from, head), to - from, a.width, step, 1}, b.head(head),
                                 out.from(from).head(head), write);
      }
    });
  });
}

Tensor Folding::fold(const Rows& x) const {
  const Dims& shape = map_.shape();
  const Dims& strides = map_.strides();
  const Elements turned = passes_.packed(
      map_.with_layout({shape[2], shape[1], shape[0]}, {strides[2], strides[1], strides[0]}));
  Tensor folded(passes_.dtype, {lines_.rows, shape[1], shape[0]});
  multiply_nodes(x, rows_of(turned), rows_of(folded), Write::kSet);
  return folded;
}

void Folding::unfold(const Rows& y, const Rows& out) const {
  multiply_nodes(y, rows_of(map_), out, Write::kAdd);
}

Elements Folding::map_gradient(const Rows& y, const Rows& x) const {
  const int64_t step = y.stride / passes_.dtype.bytes();
  // A lot's sums are no larger than its nodes' rows.
  const int64_t lots =
      std::clamp<int64_t>(lines_.rows / (2 * kNodesAtOnce + y.width), 1, kMostNodeLots);
  const LotSums sums(lots, map_.size(), passes_.dtype);
  parallel_for(lots, threads(), [&](int64_t lot) {
    Rows own = rows_of(map_);
    own.data = sums.start(lot);
    const auto add = [&](int64_t from, int64_t to) {
      for (int64_t head = 0; head < x.heads; ++head) {
        passes_.kernels.multiply({y.at(from, head), y.width, to - from, 1, step},
                                 x.from(from).head(head), own.head(head), Write::kAdd);
      }
    };
    for_each_run(lines_.rows * lot / lots, lines_.rows * (lot + 1) / lots, add);
  });
  return sums.total().with_layout(map_.shape(), map_.strides());
}

}  // namespace oarlock::cpu::gather
