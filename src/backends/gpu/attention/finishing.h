// The small kernels that come after a pass.
#pragma once

#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/softmax.h"
#include "backends/gpu/call.h"

namespace oarlock::gpu::attention {

inline constexpr int kJoinThreads = 256;

/// A block adds up the pieces of a row that several tasks shared. Each warp takes some pieces.
template <class T, bool kIsForward>
__global__ void __launch_bounds__(kJoinThreads) join_pieces(const Job<T> job) {
  using Sum = SumOf<T>;
  constexpr int kWarps = kJoinThreads / kWarp;
  Sum* shares = shared_memory<Sum>();
  const int64_t splits = job.plan.split_rows.size;
  for (const int64_t work : items_of_block(splits * job.copies)) {
    const int64_t copy = work / splits;
    const SplitRow split = job.plan.split_rows[work - copy * splits];
    const auto place_of = [&](int64_t piece) {
      return copy * job.plan.partials + split.first_partial + piece * split.partial_step;
    };
    const RowWriter<T> writer(job, job.head_of(split.head, copy), split.row, copy, -1);
    Softmax<Sum> softmax;
    if (kIsForward) {
      for (int piece = lane_index(); piece < split.pieces; piece += kWarp) {
        const Tally<Sum> tally = job.partial_tallies[place_of(piece)];
        softmax.raise(tally.top);
        softmax.total += softmax.weight_of(tally);
      }
      softmax.join_lanes(1);
      if (thread_index() == 0) writer.write_lse(softmax);
    }
    OARLOCK_UNROLL
    for (int which = 0; which < 2; ++which) {
      const Results<T>& results = job.results[which];
      for (int first = 0; first < results.width; first += kWarp) {
        const int item = smaller(first + lane_index(), results.width - 1);
        Sum sum[1] = {};
        for (int piece = warp_index(); piece < split.pieces; piece += kWarps) {
          const int64_t place = place_of(piece);
          const Sum weight = kIsForward ? softmax.weight_of(job.partial_tallies[place]) : 1;
          sum[0] = multiply_add(weight, results.partial[place * results.width + item], sum[0]);
        }
        shares[thread_index()] = sum[0];
        __syncthreads();
        if (warp_index() == 0) {
          for (int warp = 1; warp < kWarps; ++warp) {
            sum[0] += shares[warp * kWarp + lane_index()];
          }
          if (kIsForward) sum[0] *= softmax.factor();
          writer.write(which, first + lane_index(), sum);
        }
        __syncthreads();
      }
    }
  }
}

/// `parts` is [all.batch, all.index, length], and `sums` is [kept.batch, kept.index, length], where
/// each size is the same or else 1.
template <class T>
void add_heads(const Call& call, const SumOf<T>* parts, Head all, Head kept, int64_t length,
               T* sums) {
  call.for_each(kept.batch * kept.index * length, [=] __device__(int64_t place) {
    SumOf<T> sum = 0;
    for (int64_t batch = place / length / kept.index; batch < all.batch; batch += kept.batch) {
      for (int64_t head = place / length % kept.index; head < all.index; head += kept.index) {
        sum += parts[(batch * all.index + head) * length + place % length];
      }
    }
    sums[place] = narrow<T>(sum);
  });
}

}  // namespace oarlock::gpu::attention
