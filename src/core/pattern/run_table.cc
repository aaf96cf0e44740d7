#include "core/pattern/run_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/memory.h"
#include "base/parallel.h"

namespace oarlock {
namespace {

constexpr int64_t kRowsPerBlock = 256;
constexpr double kCyclesPerRow = 40;
constexpr double kCyclesPerEntry = 4;

constexpr int64_t kMostSampledRows = 128;
constexpr int64_t kRowsPerSampledRow = 32;

// Less than this is not worth a trial.
constexpr double kSmallBytes = 1 << 20;

static_assert(sizeof(KeyRun) == 3 * sizeof(int32_t), "runs are stored as an [n, 3] tensor");

}  // namespace

RunTable::RunTable(Tensor run_offsets, Tensor runs)
    : run_offsets(std::move(run_offsets)),
      runs(std::move(runs)),
      offsets(this->run_offsets.data<int64_t>()),
      first_run(reinterpret_cast<const KeyRun*>(this->runs.bytes())) {}

int64_t count_keys(std::span<const KeyRun> runs) {
  int64_t count = 0;
  for (const KeyRun& run : runs) {
    count += run.count;
  }
  return count;
}

std::vector<int64_t> pairs_before(std::span<const KeyRun> runs) {
  std::vector<int64_t> pairs(runs.size() + 1);
  for (size_t run = 0; run < runs.size(); ++run) {
    pairs[run + 1] = pairs[run] + runs[run].count;
  }
  return pairs;
}

RunTable build_table(int64_t heads, int64_t queries, BuildEstimate estimate,
                     const RowMaker& make_row) {
  // At the peak, the blocks and the joined runs both exist.
  require_room(2 * estimate.runs * sizeof(KeyRun) +
               static_cast<double>(heads) * static_cast<double>(queries) * sizeof(int64_t));
  const int64_t rows = heads * queries;
  Tensor run_offsets(kInt64, {rows + 1});
  auto* offsets = run_offsets.data<int64_t>();
  offsets[0] = 0;
  std::vector<std::vector<KeyRun>> blocks(ceil_div(rows, kRowsPerBlock));
  const int threads =
      threads_for(static_cast<double>(rows) * kCyclesPerRow + estimate.entries * kCyclesPerEntry);
  parallel_workers(std::ssize(blocks), threads, [&](TaskQueue& queue) {
    const RowMaker own_maker = make_row;  // NOLINT(performance-unnecessary-copy-initialization)
    std::vector<KeyRun> runs;
    runs.reserve(std::min(rows, kRowsPerBlock));
    RunWriter writer(runs);
    while (queue.take()) {
      const int64_t first = queue.task() * kRowsPerBlock;
      int64_t head = first / queries;
      int64_t query = first % queries;
      for (int64_t row = first; row < std::min(first + kRowsPerBlock, rows); ++row) {
        const int64_t before = std::ssize(runs);
        own_maker(head, query, writer);
        writer.end_row();
        offsets[row + 1] = std::ssize(runs) - before;
        if (++query < queries) continue;
        query = 0;
        ++head;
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
  return {std::move(run_offsets), std::move(runs)};
}

double sample_runs(int64_t heads, int64_t queries, const RowMaker& make_row) {
  const int64_t rows = heads * queries;
  const int64_t samples = std::min(ceil_div(rows, kRowsPerSampledRow), kMostSampledRows);
  std::vector<KeyRun> runs;
  RunWriter writer(runs);
  double total = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t row = sample_place(sample, samples, rows);
    make_row(row / queries, row % queries, writer);
    writer.end_row();
    total += static_cast<double>(std::ssize(runs)) / static_cast<double>(samples);
    runs.clear();
  }
  return total * static_cast<double>(rows);
}

int64_t sample_place(int64_t sample, int64_t samples, int64_t count) {
  const auto number = static_cast<double>(sample);
  const double share =
      (number + std::fmod((number + 1) * std::numbers::phi, 1)) / static_cast<double>(samples);
  return std::min(static_cast<int64_t>(share * static_cast<double>(count)), count - 1);
}

void require_room(double bytes) {
  if (bytes > kSmallBytes) allocate(static_cast<int64_t>(std::min(bytes, 0x1p62)), 1);
}

}  // namespace oarlock
