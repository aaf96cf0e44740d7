// The loading warpgroup of warpgroup_path.h, and the shared memory that it fills.
//
// It copies packs of 16 bytes, not whole tensors' boxes. So it takes listed and dilated columns as
// it does any others, and leaves zeros for hidden keys.
#pragma once

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/copying.h"
#include "backends/gpu/attention/panel_worker.h"
#include "backends/gpu/attention/warpgroup_kernels.h"
#include "backends/gpu/warpgroups.h"

namespace oarlock::gpu::attention {

/// What the workers are told of a task.
struct Ticket {
  Assignment assignment;
  /// 0 once no task is left.
  int32_t chunks;
  int32_t first_masked;
  int32_t first_value;
  int32_t rows[kWarpgroupPanelRows];
};

/// A block's shared memory, for heads of up to kWidth.
template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kRounds>
struct Pipeline {
  /// In latent attention, the values are the start of the keys, and are too wide for one
  /// warpgroup's registers. So both take the same rows, each with half of the sums.
  static constexpr bool kIsLatent = kWidth == kLatentKeyWidth;
  static constexpr int kRows = kIsLatent ? warpgroup::kRows : kWarpgroupPanelRows;
  static constexpr int kLineOperands = kIsLatent ? 1 : 2;
  static constexpr int kRowOperands = kPass == Pass::kForward ? 1 : 2;
  /// Two sums of 256 values do not fit in registers, so such a task is done twice, for half of
  /// each.
  static constexpr int kSumWidth = smaller(kWidth, kPass == Pass::kKeys ? 128 : 256);
  static constexpr int kGoes = kIsLatent ? 1 : kWidth / kSumWidth;
  /// As many columns as the registers have room for, beside the sums. A kernel that spills takes
  /// three times as long, as shared memory leaves it next to no cache.
  static constexpr int kLines = [] {
    if (kIsLatent) return 32;
    const bool has_three_terms = MatrixTiles<T, kRounds>::kTerms == 3;
    const bool is_crowded = kAdjusts || has_three_terms;
    if (kWidth == 256) return kPass == Pass::kForward && !is_crowded ? 64 : 32;
    if (kPass == Pass::kKeys) return has_three_terms || (kAdjusts && kWidth == 128) ? 32 : 64;
    if (kPass == Pass::kQueries && kWidth == 128 && !kRounds) return 64;
    if (kPass == Pass::kForward && kRounds) return 128;
    return is_crowded ? 64 : 128;
  }();

  using Shape = PanelShape<MatrixTiles<T, kRounds>, kPass, kRows, kLines, kSumWidth, kAdjusts>;
  using Rows = warpgroup::Tile<T, kRows, kWidth>[kRowOperands];
  using Lines = warpgroup::Tile<T, kLines, kWidth>;

  static constexpr int kTileBytes = (kIsLatent ? 216 : 192) << 10;
  static constexpr int kRowStages = sizeof(Rows) <= kTileBytes / 6 ? 2 : 1;
  static constexpr int kStages =
      smaller<int>((kTileBytes - kRowStages * sizeof(Rows)) / (kLineOperands * sizeof(Lines)), 4);
  // These have no barriers. A worker is done with one by the time that it frees the next one's
  // stage, and the loader writes one before it waits for that one's own.
  static constexpr int kNotes = kStages + 2;
  static constexpr int kTickets = kRowStages + 2;

  OARLOCK_DEVICE void prepare() {
    row_ring.prepare(2 * warpgroup::kWarps);
    for (auto& ring : line_rings) {
      ring.prepare(2 * warpgroup::kWarps);
    }
    next_is_known.prepare(warpgroup::kWarps);
    row_keys_are_known.prepare(warpgroup::kWarps);
  }

  Rows rows[kRowStages];
  Lines lines[kLineOperands][kStages];
  Notes<Shape> notes[kNotes];
  Ticket tickets[kTickets];
  warpgroup::Ring<kRowStages> row_ring;
  warpgroup::Ring<kStages> line_rings[2];
  /// From the loader's first thread to the others.
  warpgroup::Barrier next_is_known;
  uint32_t next_work[2];
  /// Among the loader's threads.
  warpgroup::Barrier row_keys_are_known;
  alignas(16) Range row_keys[kWarpgroupPanelRows];
};

/// Where a warpgroup stands in each ring of a Pipeline.
template <class Memory>
struct RingPlaces {
  OARLOCK_DEVICE void next_task() {
    rows.advance();
    ticket.advance();
  }
  OARLOCK_DEVICE void next_chunk() {
    lines.advance();
    notes.advance();
  }

  warpgroup::Place<Memory::kRowStages> rows;
  warpgroup::Place<Memory::kTickets> ticket;
  warpgroup::Place<Memory::kStages> lines;
  warpgroup::Place<Memory::kNotes> notes;
};

template <class Memory>
class Loader {
 public:
  using Shape = typename Memory::Shape;
  using T = typename Shape::T;

  OARLOCK_DEVICE Loader(const Job<T>& job, Memory& memory) : job_(job), memory_(memory) {}

  /// Blocks take the tasks in order, each as it comes free.
  OARLOCK_DEVICE void run() {
    const auto all =
        static_cast<uint32_t>(job_.plan.panel_tasks.size * job_.copies * Memory::kGoes);
    uint32_t parity = 0;
    for (uint32_t work = blockIdx.x; work < all; parity ^= 1) {
      uint32_t taken = 0;
      if (thread_index() == 0) taken = atomicAdd(job_.taken_tasks, 1U);
      load_task(work, parity);
      if (thread_index() == 0) memory_.next_work[parity] = gridDim.x + taken;
      memory_.next_is_known.arrive();
      memory_.next_is_known.wait(parity);
      work = memory_.next_work[parity];
    }
    if (thread_index() == 0) memory_.tickets[at_.ticket.stage].chunks = 0;
    memory_.row_ring.wait_until_empty(at_.rows);
    memory_.row_ring.mark_full(at_.rows);
    finish_copies();
  }

 private:
  /// A bundle of copies goes through the tasks together. So the heaviest tasks of all of them come
  /// first, and yet their columns stay in the cache.
  OARLOCK_DEVICE void load_task(uint32_t work, uint32_t parity) {
    const auto tasks = static_cast<uint32_t>(job_.plan.panel_tasks.size);
    const uint32_t first_copy = work / Memory::kGoes / (tasks * job_.bundle) * job_.bundle;
    const uint32_t in_bundle = work / Memory::kGoes - first_copy * tasks;
    const uint32_t bundle = smaller(job_.bundle, static_cast<uint32_t>(job_.copies) - first_copy);
    const uint32_t copy = first_copy + in_bundle % bundle;
    const Task task = job_.task_of(job_.plan.panel_tasks, in_bundle / bundle, copy);
    const Head head = job_.head_of(task.head, copy);
    const int own_row = TileCopier<Memory::kRows>::own_line();
    const int32_t row =
        own_row < Memory::kRows ? job_.plan.panel_rows[task.owner * Memory::kRows + own_row] : -1;
    const int chunks = chunks_of<Shape>(task);

    Ticket& ticket = memory_.tickets[at_.ticket.stage];
    if (thread_index() == 0) {
      ticket.assignment = {head, copy, task.first_partial, copy * tasks + in_bundle / bundle};
      ticket.chunks = chunks;
      ticket.first_masked = first_masked_chunk<Shape>(job_, task);
      ticket.first_value = static_cast<int32_t>(work % Memory::kGoes) * Memory::kSumWidth;
    }
    ticket.rows[own_row] = row;
    if (job_.ranges.data != nullptr) {
      memory_.row_keys[own_row] = keys_of(job_, head, row, Shape::kPass != Pass::kKeys);
      memory_.row_keys_are_known.arrive();
      memory_.row_keys_are_known.wait(parity);
    }

    ColumnWalk<Shape> walk(job_, task, head);
    const T* starts[] = {job_.columns[0].start(head), job_.columns[1].start(head)};
    // The rows' stage comes free later than the first chunk's.
    load_chunk(walk, starts);
    load_rows(head, row);
    OARLOCK_ROLLED
    for (int chunk = 1; chunk < chunks; ++chunk) {
      load_chunk(walk, starts);
    }
  }

  OARLOCK_DEVICE void load_rows(Head head, int32_t row) {
    if (Shape::kPass == Pass::kKeys && row >= 0 && job_.hides(head, row)) row = -1;
    memory_.row_ring.wait_until_empty(at_.rows);
    OARLOCK_UNROLL
    for (int which = 0; which < Memory::kRowOperands; ++which) {
      const TileCopier<Memory::kRows> copier(
          Shape::kPass == Pass::kKeys ? row : job_.rows[which].position_of(row));
      copier.start(job_.rows[which], job_.rows[which].start(head),
                   memory_.rows[at_.rows.stage][which]);
      if (!job_.rows[which].is_packed) ptx::fence_proxy_async();
    }
    memory_.row_ring.mark_full(at_.rows);
    at_.next_task();
  }

  OARLOCK_DEVICE void load_chunk(ColumnWalk<Shape>& walk, const T* const (&starts)[2]) {
    walk.advance();
    int32_t column = -1;
    if (const int line = TileCopier<Memory::kLines>::own_line(); line < Memory::kLines) {
      column = walk.column_at(line);
      walk.write_notes(line, column, memory_.row_keys, memory_.notes[at_.notes.stage]);
    }
    const TileCopier<Memory::kLines> copier(column);
    if constexpr (Memory::kIsLatent) memory_.line_rings[1].wait_until_empty(at_.lines);
    OARLOCK_UNROLL
    for (int which = 0; which < Memory::kLineOperands; ++which) {
      memory_.line_rings[which].wait_until_empty(at_.lines);
      copier.start(job_.columns[which], starts[which], memory_.lines[which][at_.lines.stage]);
      if (!job_.columns[which].is_packed) ptx::fence_proxy_async();
      memory_.line_rings[which].mark_full(at_.lines);
    }
    if constexpr (Memory::kIsLatent) memory_.line_rings[1].mark_full(at_.lines);
    at_.next_chunk();
  }

  const Job<T>& job_;
  Memory& memory_;
  RingPlaces<Memory> at_;
};

}  // namespace oarlock::gpu::attention
