#include "core/pattern/storage.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/memory.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/layout.h"

namespace oarlock {
namespace {

constexpr int64_t kRowsPerBlock = 256;
constexpr double kCyclesPerRow = 40;
constexpr double kCyclesPerEntry = 4;

static_assert(sizeof(KeyRun) == 3 * sizeof(int32_t), "runs are stored as an [n, 3] tensor");

int64_t largest_head(const int64_t* offsets, const KeyRun* runs, int64_t rows, int64_t queries) {
  int64_t largest = 0;
  for (int64_t row = 0; row < rows; row += queries) {
    int64_t pairs = 0;
    for (int64_t run = offsets[row]; run < offsets[row + queries]; ++run) {
      pairs += runs[run].count;
    }
    largest = std::max(largest, pairs);
  }
  return largest;
}

Pattern build(const Dims& shape, BuildEstimate estimate, const RowMaker& make_row) {
  const int64_t queries = shape[shape.size() - 2];
  const int64_t rows = element_count(leading_dims(shape, 1));
  // A trial of the peak, when the blocks and the joined runs both exist. It touches no page.
  const double peak = 2 * estimate.runs * sizeof(KeyRun) + static_cast<double>(rows) * 8;
  allocate(static_cast<int64_t>(std::min(peak, 0x1p62)), 1);

  Tensor run_offsets(kInt64, {rows + 1});
  auto* offsets = run_offsets.data<int64_t>();
  offsets[0] = 0;
  std::vector<std::vector<KeyRun>> blocks(ceil_div(rows, kRowsPerBlock));
  const int threads =
      threads_for(static_cast<double>(rows) * kCyclesPerRow + estimate.entries * kCyclesPerEntry);
  parallel_workers(std::ssize(blocks), threads, [&](TaskQueue& queue) {
    const RowMaker own_maker = make_row;  // NOLINT(performance-unnecessary-copy-initialization)
    std::vector<KeyRun> runs;
    RunWriter writer(runs);
    while (queue.take()) {
      const int64_t first = queue.task() * kRowsPerBlock;
      for (int64_t row = first; row < std::min(first + kRowsPerBlock, rows); ++row) {
        const int64_t before = std::ssize(runs);
        own_maker(row / queries, row % queries, writer);
        writer.end_row();
        offsets[row + 1] = std::ssize(runs) - before;
      }
      blocks[queue.task()] = runs;
      runs.clear();
    }
  });

  std::partial_sum(offsets, offsets + rows + 1, offsets);
  Tensor runs(kInt32, {offsets[rows], 3});
  auto* joined = reinterpret_cast<KeyRun*>(runs.bytes());
  parallel_for(std::ssize(blocks), threads, [&](int64_t block) {
    std::copy(blocks[block].begin(), blocks[block].end(), joined + offsets[block * kRowsPerBlock]);
  });
  const int64_t nnz = largest_head(offsets, joined, rows, queries);
  return PatternStorage::wrap(
      std::make_shared<const PatternStorage>(shape, std::move(run_offsets), std::move(runs), nnz));
}

}  // namespace

PatternStorage::PatternStorage(const Dims& shape, Tensor run_offsets, Tensor runs, int64_t nnz)
    : shape(shape),
      heads(element_count(leading_dims(shape, 2))),
      queries(shape[shape.size() - 2]),
      keys(shape[shape.size() - 1]),
      nnz(nnz),
      run_offsets(std::move(run_offsets)),
      runs(std::move(runs)),
      offsets(this->run_offsets.data<int64_t>()),
      first_run(reinterpret_cast<const KeyRun*>(this->runs.bytes())) {}

void check_pattern_shape(std::string_view who, const Dims& shape) {
  if (shape.size() < 2 || shape.size() > kMaxPatternRank) {
    fail(who, "the shape is ", shape, ", but must be [Lq, Lk], [H, Lq, Lk] or [B, H, Lq, Lk]");
  }
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxLength) {
      fail(who, "the shape is ", shape, ", but each size must be from 0 to ", kMaxLength);
    }
  }
}

Pattern build_pattern(std::string_view who, const Dims& shape, BuildEstimate estimate,
                      const RowMaker& make_row) {
  check_pattern_shape(who, shape);
  return allocating_for(who, [&] { return build(shape, estimate, make_row); });
}

}  // namespace oarlock
