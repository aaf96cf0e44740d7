// The panel path for 16-bit floats on Hopper. A block stays on its processor, and takes task after
// task. One warpgroup loads, running ahead into the next task, and two work on 64 rows each.
#pragma once

#include "backends/gpu/attention/warpgroup_kernels.h"

#if defined(OARLOCK_WITH_CUDA)
#include "backends/gpu/attention/warpgroup_staging.h"
#endif

namespace oarlock::gpu::attention {

#if defined(OARLOCK_WITH_CUDA)

template <class Memory>
class WarpgroupWorker {
 public:
  using Shape = typename Memory::Shape;
  using T = typename Shape::T;

  /// `group` is 0 or 1.
  OARLOCK_DEVICE WarpgroupWorker(const Job<T>& job, Memory& memory, int group)
      : job_(job), memory_(memory), group_(group) {}

  OARLOCK_DEVICE void run() {
    for (;; at_.next_task()) {
      memory_.row_ring.wait_until_full(at_.rows);
      const Ticket& ticket = memory_.tickets[at_.ticket.stage];
      // From one lane, so that the compiler knows the warp to stay together.
      const int chunks = shuffle(ticket.chunks, 0);
      if (chunks == 0) return;
      if (shuffle(ticket.rows[first_row()], 0) < 0) {
        skip(chunks);
        continue;
      }
      Worker worker(job_, ticket.assignment, ticket.rows,
                    first_row() / kTile + warp_index() % warpgroup::kWarps);
      if constexpr (Shape::kPass == Pass::kForward) {
        forward(ticket, chunks, worker);
      } else {
        backward(ticket, chunks, worker);
      }
      worker.finish(first_value(ticket));
      sync_warp();
    }
  }

 private:
  using Worker = PanelWorker<Shape>;
  using Dots = typename Worker::Dots;
  using Terms = matrix::Operand[Shape::kLines / kTile][Shape::Tiles::kTerms];
  using LinePlace = warpgroup::Place<Memory::kStages>;

  [[nodiscard]] OARLOCK_DEVICE int first_row() const {
    return Memory::kIsLatent ? 0 : group_ * warpgroup::kRows;
  }
  [[nodiscard]] OARLOCK_DEVICE int first_value(const Ticket& ticket) const {
    if (Memory::kIsLatent) return group_ * Memory::kSumWidth;
    return Memory::kGoes > 1 ? shuffle(ticket.first_value, 0) : 0;
  }

  /// For a panel that has no rows for this warpgroup.
  OARLOCK_DEVICE void skip(int chunks) {
    memory_.row_ring.mark_empty(at_.rows);
    OARLOCK_ROLLED
    for (int chunk = 0; chunk < chunks; ++chunk, at_.next_chunk()) {
      OARLOCK_UNROLL
      for (auto& ring : memory_.line_rings) {
        ring.wait_until_full(at_.lines);
        ring.mark_empty(at_.lines);
      }
    }
  }

  /// A chunk's softmax is worked out while the matrix unit adds up the chunk before it.
  OARLOCK_DEVICE void forward(const Ticket& ticket, int chunks, Worker& worker) {
    const int first_masked = shuffle(ticket.first_masked, 0);
    auto& [keys, values] = memory_.line_rings;
    Terms weights;
    {
      Dots dots;
      keys.wait_until_full(at_.lines);
      start_dots(0, dots);
      warpgroup::finish<0>(dots);
      keys.mark_empty(at_.lines);
      worker.weigh(dots, memory_.notes[at_.notes.stage], first_masked == 0);
      split(dots, weights);
      values.wait_until_full(at_.lines);
    }
    OARLOCK_ROLLED
    for (int chunk = 1; chunk < chunks; ++chunk) {
      const LinePlace last = at_.lines;
      at_.next_chunk();
      Dots dots;
      keys.wait_until_full(at_.lines);
      start_dots(0, dots);
      start_sums(1, last, first_value(ticket), weights, worker);
      warpgroup::finish<1>(dots);
      keys.mark_empty(at_.lines);
      worker.weigh(dots, memory_.notes[at_.notes.stage], chunk >= first_masked);
      // Without this wait between them, the compiler would put the next one before the softmax.
      warpgroup::pin(dots);
      values.wait_until_full(at_.lines);
      warpgroup::finish<0>(worker.sums[1]);
      values.mark_empty(last);
      worker.fade();
      split(dots, weights);
    }
    memory_.row_ring.mark_empty(at_.rows);
    start_sums(1, at_.lines, first_value(ticket), weights, worker);
    warpgroup::finish<0>(worker.sums[1]);
    values.mark_empty(at_.lines);
    at_.next_chunk();
  }

  /// While one warpgroup works out its weights, the other has the matrix unit.
  OARLOCK_DEVICE void backward(const Ticket& ticket, int chunks, Worker& worker) {
    constexpr bool kHasSecondSums = Shape::kPass == Pass::kKeys;
    const int first_masked = shuffle(ticket.first_masked, 0);
    const int first = first_value(ticket);
    auto& [firsts, seconds] = memory_.line_rings;
    OARLOCK_ROLLED
    for (int chunk = 0; chunk < chunks; ++chunk, at_.next_chunk()) {
      Dots dots;
      Dots gradients;
      firsts.wait_until_full(at_.lines);
      start_dots(0, dots);
      seconds.wait_until_full(at_.lines);
      start_dots(1, gradients);
      warpgroup::finish<0>(dots, gradients);
      if (chunk + 1 == chunks) memory_.row_ring.mark_empty(at_.rows);
      if (!kHasSecondSums) seconds.mark_empty(at_.lines);
      worker.differentiate(dots, gradients, memory_.notes[at_.notes.stage], chunk >= first_masked);
      Terms terms[2];
      split(gradients, terms[0]);
      if constexpr (kHasSecondSums) split(dots, terms[1]);
      start_sums(0, at_.lines, first, terms[0], worker);
      if constexpr (kHasSecondSums) {
        start_sums(1, at_.lines, first, terms[1], worker);
        warpgroup::finish<0>(worker.sums[0], worker.sums[1]);
        seconds.mark_empty(at_.lines);
      } else {
        warpgroup::finish<0>(worker.sums[0]);
      }
      firsts.mark_empty(at_.lines);
    }
  }

  OARLOCK_DEVICE void start_dots(int which, Dots& dots) const {
    warpgroup::start_dots(memory_.rows[at_.rows.stage][which], first_row(),
                          memory_.lines[which][at_.lines.stage], dots);
  }

  OARLOCK_DEVICE void start_sums(int which, LinePlace place, int first, const Terms& terms,
                                 Worker& worker) const {
    warpgroup::start_sums(terms, memory_.lines[which % Memory::kLineOperands][place.stage], first,
                          worker.sums[which]);
  }

  OARLOCK_DEVICE static void split(const Dots& dots, Terms& terms) {
    OARLOCK_UNROLL
    for (int tile = 0; tile < Shape::kLines / kTile; ++tile) {
      Shape::Tiles::split(dots[tile], terms[tile]);
    }
  }

  const Job<T>& job_;
  Memory& memory_;
  int group_;
  RingPlaces<Memory> at_;
};

template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kRounds>
__global__ void __launch_bounds__(kWarpgroupPanelThreads, 1)
    attend_by_warpgroups(const Job<T> job) {
  if constexpr (kHasWarpgroups) {
    using Memory = Pipeline<T, kPass, kWidth, kAdjusts, kRounds>;
    Memory& memory = *aligned_shared_memory<Memory>();
    if (thread_index() == 0) memory.prepare();
    __syncthreads();
    // A processor has 504 registers for a thread of each of the three.
    constexpr bool kIsCrowded =
        kPass == Pass::kKeys || (kPass == Pass::kForward && kAdjusts && kRounds);
    constexpr int kOfWorker = kIsCrowded && kWidth > 64 ? 232 : 224;
    if (const int group = shuffle(thread_index() / warpgroup::kThreads, 0); group == 0) {
      ptx::setmaxnreg_dec<504 - 2 * kOfWorker>();
      Loader<Memory>(job, memory).run();
    } else {
      ptx::setmaxnreg_inc<kOfWorker>();
      WarpgroupWorker<Memory>(job, memory, group - 1).run();
    }
  }
}

template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kRounds>
PanelKernel<T> warpgroup_kernel_of() {
  using Memory = Pipeline<T, kPass, kWidth, kAdjusts, kRounds>;
  static_assert(sizeof(Memory) <= 227 << 10);
  return {.function = attend_by_warpgroups<T, kPass, kWidth, kAdjusts, kRounds>,
          .shared_bytes = sizeof(Memory),
          .threads = kWarpgroupPanelThreads,
          .rows = Memory::kRows,
          .goes = Memory::kGoes};
}

template <class T, Pass kPass, int kWidth>
PanelKernel<T> warpgroup_kernel_of(bool adjusts, bool rounds) {
  if (adjusts) {
    return rounds ? warpgroup_kernel_of<T, kPass, kWidth, true, true>()
                  : warpgroup_kernel_of<T, kPass, kWidth, true, false>();
  }
  return rounds ? warpgroup_kernel_of<T, kPass, kWidth, false, true>()
                : warpgroup_kernel_of<T, kPass, kWidth, false, false>();
}

template <class T>
bool is_latent(const Job<T>& job) {
  const auto& [k, v] = job.columns;
  return v.data == k.data && v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
         v.row_stride == k.row_stride && v.column_stride == k.column_stride &&
         v.width <= smaller(k.width, kLatentValueWidth) && k.width <= kLatentKeyWidth;
}

#endif

template <class T, Pass kPass>
PanelKernel<T> warpgroup_kernel_for([[maybe_unused]] const Job<T>& job,
                                    [[maybe_unused]] bool adjusts) {
#if defined(OARLOCK_WITH_CUDA)
  const int width = job.widest();
  if (width <= 64) return warpgroup_kernel_of<T, kPass, 64>(adjusts, job.rounds);
  if (width <= 128) return warpgroup_kernel_of<T, kPass, 128>(adjusts, job.rounds);
  if (width <= 256) return warpgroup_kernel_of<T, kPass, 256>(adjusts, job.rounds);
  if constexpr (kPass == Pass::kForward) {
    if (is_latent(job) && !adjusts) {
      return job.rounds ? warpgroup_kernel_of<T, kPass, kLatentKeyWidth, false, true>()
                        : warpgroup_kernel_of<T, kPass, kLatentKeyWidth, false, false>();
    }
  }
#endif
  return {};
}

}  // namespace oarlock::gpu::attention
