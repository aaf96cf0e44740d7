#include "backends/cpu/gather/additive.h"

#include <algorithm>

#include "base/parallel.h"
#include "core/floats.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::gather {
namespace {

/// A chunk's padded rows take about this much of the first cache.
constexpr int64_t kChunkBytes = 12 << 10;
constexpr int64_t kMostPieceLots = 64;

std::byte* cleared(Scratch& scratch, int64_t count, int64_t item_bytes) {
  std::byte* memory = scratch.room(count, item_bytes);
  std::fill_n(memory, count * item_bytes + kWidestVectorBytes, std::byte{});
  return memory;
}

/// Row by row, out = sums * factors.
void write_products(const void* sums, int64_t stride, const Elements& factors, int64_t rows,
                    const Rows& out) {
  const auto write = [&]<class T>(T) {
    const T* own = factors.data<T>();
    for (int64_t row = 0, width = factors.size(); row < rows; ++row) {
      const T* from = static_cast<const T*>(sums) + row * stride;
      std::transform(from, from + width, own, out.at<T>(row), std::multiplies());
    }
  };
  factors.dtype() == kFloat32 ? write(float{}) : write(double{});
}

}  // namespace

/// One thread's way through stretches, a few entries at a time.
class AdditiveScores::Chunks {
 public:
  explicit Chunks(const AdditiveScores& scores)
      : item(scores.passes_.dtype.bytes()),
        size(std::clamp<int64_t>(kChunkBytes / (scores.padded_ * item + 1) / 4 * 4, 16, 256)),
        additive{scores.score_vector_.bytes(), scores.sizes_.negative_slope,
                 scores.map_ ? cleared(mapped_, size, scores.padded_ * item) : nullptr,
                 scores.padded_},
        features(picked_.room(size, scores.sizes_.features * item)),
        scores_(scores) {}

  /// Calls visit(first, chunk), with the chunk's features and their map in place.
  template <class Visit>
  void for_each(const Stretch& stretch, const int32_t* edges, const Visit& visit) const {
    const int64_t width = scores_.sizes_.features;
    for (int64_t first = 0; first < stretch.entries; first += size) {
      const int64_t count = std::min(size, stretch.entries - first);
      if (scores_.map_) {
        pick_rows(scores_.features_, edges + first, count, width * item, features);
        scores_.passes_.kernels.multiply({features, count, width, width, 1}, rows_of(*scores_.map_),
                                         mapped_rows(), Write::kSet);
      }
      visit(first, Stretch{0, count, nullptr, stretch.others + first, stretch.own + first});
    }
  }

  [[nodiscard]] Rows mapped_rows() const {
    return {static_cast<std::byte*>(additive.mapped), additive.padded * item, 0, 1, scores_.width_};
  }

 private:
  Scratch mapped_;
  Scratch picked_;

 public:
  int64_t item;
  int64_t size;
  Additive additive;
  std::byte* features;

 private:
  const AdditiveScores& scores_;
};

AdditiveScores::AdditiveScores(const Passes& passes, const Call& call,
                               const graphs::Geometry& sizes, const void* features)
    : passes_(passes),
      sizes_(sizes),
      q_(passes.packed(call.input("q"))),
      k_(passes.packed(call.input("k"))),
      score_vector_(passes.packed(call.input("score_vector"))),
      features_(features),
      width_(sizes.heads * sizes.head_size),
      padded_(passes.padded(width_)) {
  if (!call.has("key_map")) return;
  map_ = passes.packed(call.input("key_map")).with_layout({sizes.features, width_}, {width_, 1});
}

void AdditiveScores::score(const Graph& graph, void* scores) const {
  const Compressed lines = graph.lines();
  const Pieces pieces(lines, (width_ + 8 * sizes_.heads) * (map_ ? 1 + sizes_.features / 8 : 1));
  parallel_workers(pieces.count(), pieces.threads, [&](TaskQueue& queue) {
    StretchReader reader(passes_.all, lines);
    const Chunks chunks(*this);
    while (queue.take(kPiecesInARow)) {
      const Piece& piece = pieces.all[queue.task()];
      const auto score_chunk = [&](int64_t first, const Stretch& chunk) {
        const Strip to = Strip(scores, passes_.dtype).from((piece.entry + first) * sizes_.heads);
        passes_.kernels.additive_scores(chunk, rows_of(q_).from(piece.row), rows_of(k_),
                                        chunks.additive, sizes_.scale, to.writable());
      };
      chunks.for_each(reader.pairs_of(piece), graph.order() + piece.entry, score_chunk);
    }
  });
}

void AdditiveScores::derive(const Graph& graph, bool by_targets, const int32_t* edges,
                            const Weights& dscores, const Rows& out, Extras& extras) const {
  const TypedKernels& kernels = passes_.kernels;
  const DType dtype = passes_.dtype;
  const int64_t features = sizes_.features;
  const Compressed lines = graph.lines();
  const Rows own = rows_of(by_targets ? q_ : k_);
  const Rows others = rows_of(by_targets ? k_ : q_);
  const Pieces pieces(lines, padded_ * (map_ ? 2 + features / 4 : 2));
  const RowSums row_sums(pieces, out, dtype);
  const bool wants_features = map_ && extras.dfeatures != nullptr;
  const std::optional<Elements> turned =
      wants_features ? std::optional(passes_.packed(sparse::transposed(*map_).values()))
                     : std::nullopt;

  // A lot's sums are those for the vector, and then for the map.
  const int64_t map_size = extras.wants_map ? features * width_ : 0;
  const int64_t most_lots = std::min(pieces.count(), lines.entries / (4 * features + 1));
  const int64_t lots = std::clamp<int64_t>(most_lots, 1, kMostPieceLots);
  const LotSums lot_sums(lots, padded_ + map_size, dtype);
  parallel_workers(lots, pieces.threads, [&](TaskQueue& queue) {
    StretchReader reader(passes_.all, lines);
    const Chunks chunks(*this);
    const int64_t row_bytes = padded_ * chunks.item;
    Scratch for_repeats, for_weights, for_sums;  // NOLINT(readability-isolate-declaration)
    std::byte* repeats = cleared(for_repeats, chunks.size, row_bytes);
    while (queue.take()) {
      std::byte* of_lot = lot_sums.start(queue.task());
      const Rows dmap{of_lot + row_bytes, width_ * chunks.item, 0, 1, width_};
      const int64_t end = pieces.count() * (queue.task() + 1) / lots;
      for (int64_t place = pieces.count() * queue.task() / lots; place < end; ++place) {
        stop_if_interrupted();
        const Piece& piece = pieces.all[place];
        const Strip weights(passes_.read(dscores, piece, sizes_.heads, for_weights), dtype);
        // The row after the piece's own has its terms for the vector.
        std::byte* sums = cleared(for_sums, piece.rows + 1, row_bytes);
        std::byte* dvector = extras.wants_vector ? sums + piece.rows * row_bytes : nullptr;
        const auto derive_chunk = [&](int64_t first, const Stretch& chunk) {
          kernels.additive_terms(chunk, own.from(piece.row), others, chunks.additive,
                                 weights.from(first * sizes_.heads).data, sums, dvector, repeats);
          if (extras.wants_map) {
            kernels.multiply({chunks.features, features, chunk.entries, 1, features},
                             chunks.mapped_rows(), dmap, Write::kAdd);
          }
          if (!turned) return;
          const Rows dfeatures{extras.dfeatures, features * chunks.item, 0, 1, features};
          kernels.multiply({chunks.additive.mapped, chunk.entries, width_, padded_, 1},
                           rows_of(*turned), dfeatures.from(piece.entry + first), Write::kAdd);
        };
        chunks.for_each(reader.pairs_of(piece), map_ ? edges + piece.entry : nullptr, derive_chunk);
        write_products(sums, padded_, score_vector_, piece.rows, row_sums.place_for(piece));
        if (dvector != nullptr) add_to(of_lot, dvector, width_, dtype);
      }
    }
  });
  row_sums.finish();
  const Elements totals = lot_sums.total();
  if (extras.wants_vector) extras.dscore_vector = totals.with_layout({width_}, {1});
  if (!extras.wants_map) return;
  const Strip of_map = Strip(totals).from(padded_);
  extras.dkey_map = converted(TensorView(of_map.data, 0, Device{}, dtype, {map_size}, {1}), dtype);
}

}  // namespace oarlock::cpu::gather
