// A block of threads scores a tile of keys for a few queries. Its 64 rows are those queries with
// some of their heads, and it goes through the heads while the keys stay in shared memory.
#pragma once

#include "backends/gpu/attention/inputs.h"
#include "backends/gpu/attention/tiles.h"
#include "backends/gpu/top_keys/ranks.h"

#if defined(OARLOCK_WITH_CUDA)
#include "backends/gpu/warpgroups.h"
#endif

namespace oarlock::gpu::choosing {

using attention::for_each_item;
using attention::Head;
using attention::kTile;
using attention::Matrices;
using attention::PaddedTile;
using attention::Range;

inline constexpr int kScoringWarps = 4;
inline constexpr int kScoringRows = kScoringWarps * kTile;
template <class T>
inline constexpr int kScoredKeys = sizeof(T) == sizeof(double) ? 64 : 128;

template <class T>
struct Scoring {
  using Sum = SumOf<T>;

  [[nodiscard]] OARLOCK_DEVICE Sum weight(Head head, int64_t query) const {
    if (weights.data != nullptr) return widen(weights.start(head)[query * weights.row_stride]);
    if (float_weights.data == nullptr) return 1;
    return float_weights.start(head)[query * float_weights.row_stride];
  }

  Matrices<T> q;
  Matrices<T> k;
  Matrices<T> weights;
  Matrices<float> float_weights;
  attention::GivenRanges ranges;
  attention::KeyMask mask;
  int64_t kv_heads;
  int32_t heads_per_kv;
  int32_t block_size;
  /// A tile has 2 to the power of this many queries.
  int32_t query_bits;
  bool relu;
};

/// Without ReLU the reference adds up the heads first, which matters if a key is infinite.
template <class T>
OARLOCK_DEVICE SumOf<T> score_by_definition(const Scoring<T>& in, Head kv_head, int64_t query,
                                            int32_t key) {
  const T* own = in.k.start(kv_head) + key * in.k.row_stride;
  SumOf<T> score = 0;
  OARLOCK_ROLLED
  for (int column = 0; column < in.k.width; ++column) {
    SumOf<T> sum = 0;
    OARLOCK_ROLLED
    for (int index = 0; index < in.heads_per_kv; ++index) {
      const Head head{kv_head.batch, kv_head.index * in.heads_per_kv + index};
      const T value = in.q.start(head)[query * in.q.row_stride + column * in.q.column_stride];
      sum = multiply_add(in.weight(head, query), widen(value), sum);
    }
    score = multiply_add(sum, widen(own[column * in.k.column_stride]), score);
  }
  return score;
}

/// Heads are taken kWidth values at a time.
template <class T, int kWidth, bool kByWarpgroup>
struct ScoringMemory {
  static constexpr int kKeys = kScoredKeys<T>;
  static constexpr int kStages = kCopiesInBackground && kIsHalf<T> ? 2 : 1;

#if defined(OARLOCK_WITH_CUDA)
  template <int kLines>
  using Tile = std::conditional_t<kByWarpgroup, warpgroup::Tile<T, kLines, larger(kWidth, 64)>,
                                  PaddedTile<T, kLines, kWidth>>;
#else
  template <int kLines>
  using Tile = PaddedTile<T, kLines, kWidth>;
#endif

  struct Operands {
    Tile<kKeys> keys;
    Tile<kScoringRows> rows[kStages];
  };

  union {
    Operands operands;
    SumOf<T> scores[kScoringRows][kKeys + 1];
  };
  Range ranges[kScoringRows];
  bool is_shown[kKeys];
};

template <class T, int kWidth>
class TileScorer {
 public:
  using Sum = SumOf<T>;

  OARLOCK_DEVICE TileScorer(const Scoring<T>& in, Head kv_head, int64_t first_query, int queries,
                            int32_t first_key)
      : in_(in),
        memory_(*aligned_shared_memory<Memory>()),
        kv_head_(kv_head),
        first_query_(first_query),
        queries_(queries),
        keys_{first_key, first_key + at_most(kKeys, in.ranges.keys - first_key)} {}

  /// Whether any of the queries may have any of the keys.
  OARLOCK_DEVICE bool read_limits() {
    bool meets = false;
    if (const int query = thread_index(); query < queries_) {
      memory_.ranges[query] = in_.ranges.of(kv_head_.batch, first_query_ + query).within(keys_);
      meets = !memory_.ranges[query].is_empty();
    }
    for (const int key : share_of_block(keys_.end - keys_.first)) {
      memory_.is_shown[key] =
          in_.mask.flags == nullptr ||
          in_.mask.flags[kv_head_.batch * in_.mask.stride + keys_.first + key] != 0;
    }
    return __syncthreads_or(meets ? 1 : 0) != 0;
  }

  /// Leaves each query's scores in shared memory.
  OARLOCK_DEVICE void score() {
    const int slabs = larger(ceil_div(in_.k.width, kWidth), 1);
    Dots sums = {};
    OARLOCK_ROLLED
    for (int first_head = 0, stage = 0; first_head < in_.heads_per_kv; first_head += heads()) {
      Sum weights[Tiles::kRowsPerLane];
      OARLOCK_UNROLL
      for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
        const int own = own_row(row * Tiles::kNeighbours);
        weights[row] =
            has_row(first_head, own) ? in_.weight(head_of(first_head, own), query_of(own)) : 0;
      }
      Dots dots[1] = {};
      OARLOCK_ROLLED
      for (int slab = 0; slab < slabs; ++slab, stage = (stage + 1) % Memory::kStages) {
        bring_operands(first_head, slab, slabs, stage);
        multiply(first_head, slab, stage, dots);
      }
      add_heads(first_head, weights, dots[0], sums);
    }
    __syncthreads();
    for_each_item(sums, [&](Sum sum, int tile, int item) {
      memory_.scores[own_row(item)][tile * kTile + Tiles::line_of(item)] = sum;
    });
    __syncthreads();
    if (heads() > 1) fold_heads();
  }

  /// Each of `rows` starts `stride` after the last. Blocks of several keys must start as 0.
  OARLOCK_DEVICE void write_ranks(Rank<Sum>* rows, int64_t stride) const {
    const int32_t size = in_.block_size;
    const int32_t first_block = keys_.first / size;
    const int blocks =
        size == 1 ? at_most(kKeys, stride - first_block) : (keys_.end - 1) / size - first_block + 1;
    int team = 1;
    while (team < blocks) {
      team *= 2;
    }
    const int32_t block = first_block + thread_index() % team;
    if (block - first_block >= blocks) return;
    const Range own{at_most(INT32_MAX, int64_t{block} * size),
                    at_most(INT32_MAX, (int64_t{block} + 1) * size)};
    for (int query = thread_index() / team; query < queries_; query += thread_count() / team) {
      const Rank<Sum> best = best_of(query, own.within(memory_.ranges[query]));
      if (size == 1) {
        rows[query * stride + block] = best;
      } else if (best != 0) {
        atomicMax(&rows[query * stride + block], best);
      }
    }
  }

 private:
  static constexpr bool kByWarpgroup = kIsHalf<T> && kHasWarpgroups;
  using Memory = ScoringMemory<T, kWidth, kByWarpgroup>;
  using Tiles = attention::TilesFor<T>;
  static constexpr int kKeys = Memory::kKeys;
  using Dots = Sum[kKeys / kTile][Tiles::kItems];

  /// How many a tile has at once.
  [[nodiscard]] OARLOCK_DEVICE int heads() const { return kScoringRows >> in_.query_bits; }
  OARLOCK_DEVICE static int own_row(int item) { return warp_index() * kTile + Tiles::row_of(item); }
  [[nodiscard]] OARLOCK_DEVICE int64_t query_of(int row) const {
    return first_query_ + (row & ((1 << in_.query_bits) - 1));
  }
  [[nodiscard]] OARLOCK_DEVICE Head head_of(int first_head, int row) const {
    return {kv_head_.batch,
            kv_head_.index * in_.heads_per_kv + first_head + (row >> in_.query_bits)};
  }
  [[nodiscard]] OARLOCK_DEVICE bool has_row(int first_head, int row) const {
    return (row & ((1 << in_.query_bits) - 1)) < queries_ &&
           first_head + (row >> in_.query_bits) < in_.heads_per_kv;
  }

  /// `line_at` gives null for zeros.
  template <int kLines, class Tile, class LineAt>
  OARLOCK_DEVICE static void start_copies(const Matrices<T>& from, int slab, Tile& to,
                                          LineAt line_at) {
    constexpr int kPacks = kWidth / Pack<T>::kCount;
    constexpr int kAtOnce = kScoringWarps * kWarp / kPacks;
    const int pack = thread_index() % kPacks;
    const int first = slab * kWidth + pack * Pack<T>::kCount;
    if (from.is_packed) {
      // Unrolled, its addresses would take the sums' registers.
      OARLOCK_ROLLED
      for (int line = thread_index() / kPacks; line < kLines; line += kAtOnce) {
        const T* own = line_at(line);
        const bool is_there = own != nullptr && first < from.width;
        start_copy(&to.at(line, pack), is_there ? own + first : from.data, is_there);
      }
      return;
    }
    OARLOCK_ROLLED
    for (int line = thread_index() / kPacks; line < kLines; line += kAtOnce) {
      const T* own = line_at(line);
      to.at(line, pack) = own == nullptr ? Pack<T>{}
                                         : load_pack(own + first * from.column_stride,
                                                     from.width - first, from.column_stride);
    }
  }

  OARLOCK_DEVICE void start_rows(int first_head, int slab, int stage) const {
    const T* start = in_.q.start(head_of(first_head, 0)) + first_query_ * in_.q.row_stride;
    start_copies<kScoringRows>(in_.q, slab, memory_.operands.rows[stage], [&](int row) {
      const int64_t place = (row >> in_.query_bits) * in_.q.head_stride +
                            (row & ((1 << in_.query_bits) - 1)) * in_.q.row_stride;
      return has_row(first_head, row) ? start + place : nullptr;
    });
  }

  /// With two stages, the next step's rows are copied while this one's are worked on.
  OARLOCK_DEVICE void bring_operands(int first_head, int slab, int slabs, int stage) const {
    const bool is_first = first_head == 0 && slab == 0;
    if (!is_first && (slabs > 1 || Memory::kStages == 1)) __syncthreads();
    if (is_first || slabs > 1) {
      const T* start = in_.k.start(kv_head_) + keys_.first * in_.k.row_stride;
      start_copies<kKeys>(in_.k, slab, memory_.operands.keys, [&](int key) {
        return key < keys_.end - keys_.first ? start + key * in_.k.row_stride : nullptr;
      });
    }
    if (is_first || Memory::kStages == 1) start_rows(first_head, slab, stage);
    finish_copies();
#if defined(OARLOCK_WITH_CUDA)
    if constexpr (kByWarpgroup) ptx::fence_proxy_async();
#endif
    __syncthreads();
    const int next_head = slab + 1 < slabs ? first_head : first_head + heads();
    if (Memory::kStages > 1 && next_head < in_.heads_per_kv) {
      start_rows(next_head, slab + 1 < slabs ? slab + 1 : 0, 1 - stage);
    }
  }

  OARLOCK_DEVICE void multiply(int first_head, int slab, int stage, Dots (&dots)[1]) const {
    auto& [keys, rows] = memory_.operands;
    if constexpr (kByWarpgroup) {
#if defined(OARLOCK_WITH_CUDA)
      warpgroup::start_dots</*kAdds=*/true>(rows[stage], 0, keys, dots[0]);
      warpgroup::finish<0>(dots[0]);
#endif
    } else if (first_head + (warp_index() * kTile >> in_.query_bits) < in_.heads_per_kv) {
      Tiles::template dot<kWidth, PaddedTile<T, kKeys, kWidth>::kStride>(
          rows[stage].at(warp_index() * kTile, 0).items, keys.values,
          smaller(in_.k.width - slab * kWidth, kWidth), dots);
    }
  }

  /// A row that is not there is left out, as its zeros times an infinite key are NaN.
  OARLOCK_DEVICE void add_heads(int first_head, const Sum (&weights)[Tiles::kRowsPerLane],
                                Dots& dots, Dots& sums) const {
    const Sum floor = in_.relu ? 0 : -infinity<Sum>();
    OARLOCK_UNROLL
    for (int row = 0; row < Tiles::kRowsPerLane; ++row) {
      if (!has_row(first_head, own_row(row * Tiles::kNeighbours))) continue;
      for_each_item(dots, [&](Sum dot, int tile, int item) {
        if (Tiles::own_row_of(item) != row) return;
        sums[tile][item] = multiply_add(weights[row], larger_or_nan(dot, floor), sums[tile][item]);
      });
    }
  }

  OARLOCK_DEVICE void fold_heads() const {
    const int rows = smaller(heads(), in_.heads_per_kv) << in_.query_bits;
    for (const int place : share_of_block(queries_ * kKeys)) {
      Sum sum = 0;
      for (int row = place / kKeys; row < rows; row += 1 << in_.query_bits) {
        sum += memory_.scores[row][place % kKeys];
      }
      memory_.scores[place / kKeys][place % kKeys] = sum;
    }
    __syncthreads();
  }

  [[nodiscard]] OARLOCK_DEVICE Rank<Sum> best_of(int query, Range keys) const {
    Rank<Sum> best = 0;
    for (int32_t key = keys.first; key < keys.end; ++key) {
      if (!memory_.is_shown[key - keys_.first]) continue;
      Sum score = memory_.scores[query][key - keys_.first];
      if (!is_finite(score) && !in_.relu) {
        score = score_by_definition(in_, kv_head_, first_query_ + query, key);
      }
      best = larger(best, rank_of(score));
    }
    return best;
  }

  const Scoring<T>& in_;
  Memory& memory_;
  Head kv_head_;
  int64_t first_query_;
  int queries_;
  Range keys_;
};

template <class T, class Word>
OARLOCK_ANYWHERE int64_t tiles_down(const Scoring<T>& in, const Batch<Word>& batch) {
  return ceil_div(batch.queries, 1 << in.query_bits);
}

template <class T, class Word>
OARLOCK_ANYWHERE int64_t count_tiles(const Scoring<T>& in, const Batch<Word>& batch) {
  return batch.lists * tiles_down(in, batch) * ceil_div(in.ranges.keys, kScoredKeys<T>);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kScoringWarps* kWarp, kIsHalf<T>&& kHasWarpgroups ? 3 : 1)
    rank_blocks(const Scoring<T> in, const Batch<Rank<SumOf<T>>> batch) {
  const int64_t down = tiles_down(in, batch);
  const int64_t across = ceil_div(in.ranges.keys, kScoredKeys<T>);
  for (const int64_t tile : items_of_block(count_tiles(in, batch))) {
    const int64_t list = tile / (down * across);
    const int64_t query = tile % down << in.query_bits;
    const int64_t own = batch.first_list + list;
    TileScorer<T, kWidth> scorer(in, {own / in.kv_heads, own % in.kv_heads},
                                 batch.first_query + query,
                                 at_most(1 << in.query_bits, batch.queries - query),
                                 static_cast<int32_t>(tile / down % across * kScoredKeys<T>));
    if (scorer.read_limits()) {
      scorer.score();
      scorer.write_ranks(batch.row(list, query), batch.stride);
    }
    __syncthreads();
  }
}

}  // namespace oarlock::gpu::choosing
