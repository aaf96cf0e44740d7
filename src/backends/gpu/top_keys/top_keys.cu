// top_keys. A batch of queries at a time has its blocks ranked, and then each one's best picked.
#include <bit>

#include "backends/gpu/top_keys/picking.h"
#include "backends/gpu/top_keys/scoring.h"

namespace oarlock::gpu {
namespace choosing {
namespace {

/// The ranks that exist at one time, unless one query has more.
constexpr int64_t kRanksAtOnce = 1 << 24;

/// With its own heads, which none of q's share.
template <class T>
Matrices<T> unshared(const AnyView& view) {
  if (view.shape(1) == 0) return {};
  return attention::matrices_of<T>(view, view.shape(1));
}

template <class T>
Scoring<T> scoring_of(const Call& call) {
  Scoring<T> in{};
  in.q = unshared<T>(call.input("q"));
  in.k = unshared<T>(call.input("k"));
  if (call.has("weights") && call.input("weights").dtype().bytes() == sizeof(T)) {
    in.weights = unshared<T>(call.input("weights"));
  } else if (call.has("weights")) {
    in.float_weights = unshared<float>(call.input("weights"));
  }
  in.ranges = attention::given_ranges_of(call, call.attribute<bool>("causal"));
  in.mask = attention::key_mask_of(call);
  in.kv_heads = call.input("k").shape(1);
  in.heads_per_kv = static_cast<int32_t>(call.input("q").shape(1) / in.kv_heads);
  in.block_size = static_cast<int32_t>(
      smaller(call.attribute<int64_t>("block_size"), larger<int64_t>(in.ranges.keys, 1)));
  in.relu = call.attribute<bool>("relu");
  return in;
}

template <class T, int kWidth>
int shared_bytes_on(const Chip& chip) {
  return chip.has_warpgroups ? sizeof(ScoringMemory<T, kWidth, kIsHalf<T>>)
                             : sizeof(ScoringMemory<T, kWidth, false>);
}

template <class T, int kWidth, class Word>
void launch_ranking(const Call& call, const Scoring<T>& in, const Batch<Word>& batch) {
  const Chip chip = call.chip();
  call.launch(rank_blocks<T, kWidth>,
              {count_tiles(in, batch), kScoringWarps * chip.warp, shared_bytes_on<T, kWidth>(chip)},
              in, batch);
}

template <class T, class Word>
void rank_batch(const Call& call, Scoring<T> in, const Batch<Word>& batch) {
  const auto queries = static_cast<uint32_t>(smaller<int64_t>(batch.queries, kScoringRows));
  in.query_bits = static_cast<int32_t>(std::bit_width(queries - 1));
  if (in.block_size > 1) {
    call.fill(batch.ranks, 0, batch.lists * batch.queries * batch.stride * int64_t{sizeof(Word)});
  }
  constexpr int kWidth = 256 / sizeof(T);
  if constexpr (kIsHalf<T>) {
    const bool fits = shared_bytes_on<T, kWidth>(call.chip()) <= call.chip().shared_bytes;
    if (in.k.width <= kWidth / 2 || !fits) return launch_ranking<T, kWidth / 2>(call, in, batch);
  }
  launch_ranking<T, kWidth>(call, in, batch);
}

template <class T>
void top_keys(const Call& call) {
  using Word = Rank<SumOf<T>>;
  const AnyView indices = call.output("indices");
  if (indices.size() == 0) return;
  const Scoring<T> in = scoring_of<T>(call);
  const int64_t lists = indices.shape(0) * indices.shape(1);
  const int64_t queries = indices.shape(2);
  const int64_t packs = ceil_div(ceil_div(in.ranges.keys, in.block_size), Pack<Word>::kCount);
  const int64_t stride = packs * Pack<Word>::kCount;
  const auto rows = static_cast<int64_t>(
      std::bit_floor<uint64_t>(larger<int64_t>(kRanksAtOnce / larger<int64_t>(stride, 1), 1)));
  const int64_t queries_at_once = smaller(rows, queries);
  const int64_t lists_at_once = smaller(rows / queries_at_once, lists);
  Word* ranks = call.room<Word>(lists_at_once * queries_at_once * stride);

  const Picking picking{in.ranges, in.kv_heads, in.block_size, indices.shape(3),
                        static_cast<int32_t*>(indices.handle())};
  int threads = 2 * kMaxWarp;
  while (threads < kMostPickingThreads && 4 * int64_t{threads} < packs) {
    threads *= 2;
  }
  for (int64_t list = 0; list < lists; list += lists_at_once) {
    for (int64_t query = 0; query < queries; query += queries_at_once) {
      const Batch<Word> batch{ranks, stride,
                              list,  smaller(lists_at_once, lists - list),
                              query, smaller(queries_at_once, queries - query)};
      rank_batch(call, in, batch);
      call.launch(pick_best<Word>, {batch.lists * batch.queries, threads, sizeof(PickingMemory)},
                  batch, picking);
    }
  }
}

}  // namespace
}  // namespace choosing

void add_top_keys_kernels(extension::Library& library) {
  library.find("top_keys")
      .kernel<float, double, Float16, BFloat16>(
          kDeviceType, []<class T>(const Call& call) { choosing::top_keys<T>(call); },
          extension::kStrided);
}

}  // namespace oarlock::gpu
