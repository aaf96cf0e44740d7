// edge_attention, as a few passes over the edges. What they hand on is a number for each edge and
// head, in the order of the edges' targets.
#include <algorithm>
#include <optional>

#include "backends/cpu/gather/additive.h"
#include "backends/cpu/gather/folding.h"
#include "backends/cpu/gather/operators.h"
#include "core/floats.h"
#include "core/layout.h"

namespace oarlock::cpu::gather {
namespace {

/// About the numbers that a row sum could add in the time of softmax's work on one.
constexpr int64_t kSoftmaxCost = 16;

/// Each of `values` becomes combine(itself, its twin among `others`).
template <class Combine>
void update(DType dtype, void* values, const void* others, int64_t count, Combine combine) {
  const auto as = [&]<class T>(T) {
    T* own = static_cast<T*>(values);
    std::transform(own, own + count, static_cast<const T*>(others), own, combine);
  };
  dtype == kFloat32 ? as(float{}) : as(double{});
}

/// What both passes start from.
class EdgeCall : public Passes, public graphs::Geometry {
 protected:
  EdgeCall(Call& call, const Kernels& kernels)
      : Passes(kernels, sum_type(call.dtype)),
        Geometry(call),
        call_(call),
        graph_(call),
        lines_(graph_.lines()),
        places_(graph_.lines_of_places(edges)),
        features_(packed_if_any("edge_features")),
        gains_(packed_if_any("gains")),
        entry_bytes_(heads * dtype.bytes()) {
    if (is_additive)
      additive_.emplace(*this, call, *this, features_ ? features_->bytes() : nullptr);
    if (call.has("key_map") && !is_additive) keys_.emplace(*this, lines_, call.input("key_map"));
    if (call.has("value_map")) values_.emplace(*this, lines_, call.input("value_map"));
  }

  [[nodiscard]] std::optional<Elements> packed_if_any(const char* name) const {
    return call_.has(name) ? std::optional(packed(call_.input(name))) : std::nullopt;
  }

  [[nodiscard]] Tensor for_entries() const { return {dtype, {lines_.entries, heads}}; }
  [[nodiscard]] std::byte* at(const Tensor& numbers, const Piece& piece) const {
    return numbers.bytes() + piece.entry * entry_bytes_;
  }

  /// Room for an output with a row for each edge. One that the mask leaves out has zeros.
  [[nodiscard]] Elements room_for_edges(const char* output) const {
    Elements room = room_for(call_, output);
    if (lines_.entries < edges) {
      std::fill_n(as_writable(room).bytes(), room.size() * dtype.bytes(), std::byte{});
    }
    return room;
  }

  /// Between a piece's numbers and an array in the edges' own order.
  void pick(const Elements& from, const Piece& piece, void* to) const {
    pick_rows(from.bytes(), graph_.order() + piece.entry, piece.entries, entry_bytes_, to);
  }
  void place(const void* from, const Piece& piece, const Elements& to) const {
    place_rows(from, graph_.order() + piece.entry, piece.entries, to.shape()[1] * dtype.bytes(),
               as_writable(to).bytes());
  }

  /// The same row for every head.
  [[nodiscard]] Rows feature_rows() const {
    Rows rows = rows_of(features_.value());
    rows.heads = heads;
    return rows;
  }

  /// factor * own[target] · (others[source] + the edge's mapped features). It gives `own` folded.
  std::optional<Tensor> find_dots(const Elements& own, const char* others,
                                  const std::optional<Folding>& map, double factor,
                                  const Tensor& scores) const {
    dots(lines_, rows_of(own), rows_of(plain(call_.input(others))), factor, scores.bytes());
    if (!map) return std::nullopt;
    Tensor folded = map->fold(rows_of(own));
    dots(places_, rows_of(folded), feature_rows(), factor, scores.bytes(), Write::kAdd);
    return folded;
  }

  [[nodiscard]] Tensor add_up_features(const Tensor& weights) const {
    Tensor sums(dtype, {targets, heads, features});
    add_up(places_, {Strip(weights.bytes(), dtype)}, feature_rows(), rows_of(sums));
    return sums;
  }

  /// Writes the weighted sums of others[source] + the edge's mapped features. It gives those of the
  /// features.
  std::optional<Tensor> find_sums(const Tensor& weights, const char* others,
                                  const std::optional<Folding>& map, const char* output) const {
    const Elements out = room_for(call_, output);
    add_up(lines_, {Strip(weights.bytes(), dtype)}, rows_of(plain(call_.input(others))),
           rows_of(out));
    std::optional<Tensor> of_features;
    if (map) map->unfold(rows_of(of_features.emplace(add_up_features(weights))), rows_of(out));
    deliver(call_, output, out);
    return of_features;
  }

  Call& call_;
  Graph graph_;
  Compressed lines_;
  Compressed places_;
  std::optional<Elements> features_;
  std::optional<Elements> gains_;
  int64_t entry_bytes_;
  std::optional<AdditiveScores> additive_;
  std::optional<Folding> keys_;
  std::optional<Folding> values_;
};

class ForwardEdges : EdgeCall {
 public:
  ForwardEdges(Call& call, const Kernels& kernels) : EdgeCall(call, kernels) {}

  void run() const {
    const Tensor numbers = for_entries();
    if (additive_) {
      additive_->score(graph_, numbers.bytes());
    } else {
      find_dots(plain(call_.input("q")), "k", keys_, scale, numbers);
    }
    const Elements weights = room_for_edges("weights");
    for_whole_rows(lines_, kSoftmaxCost * heads,
                   [&](const Piece& piece, const Stretch& stretch, Scratch& scratch) {
                     std::byte* own = at(numbers, piece);
                     std::byte* spare = scratch.room(piece.entries, entry_bytes_);
                     kernels.softmax(stretch, heads, own, spare);
                     place(own, piece, weights);
                     if (!gains_) return;
                     pick(*gains_, piece, spare);
                     update(dtype, own, spare, piece.entries * heads, std::multiplies());
                   });
    find_sums(numbers, "v", values_, "out");
  }
};

class BackwardEdges : EdgeCall {
 public:
  BackwardEdges(Call& call, const Kernels& kernels)
      : EdgeCall(call, kernels),
        grad_(plain(call.input("grad"))),
        weights_(for_entries()),
        dscores_(for_entries()) {}

  void run() {
    const std::optional<Tensor> folded_grad = find_dots(grad_, "v", values_, 1, dscores_);
    go_through_softmax();
    if (call_.has("dedge_features")) dfeatures_ = zeros(dtype, {lines_.entries, features});
    if (values_ && call_.has("dvalue_map")) {
      deliver(call_, "dvalue_map",
              values_->map_gradient(rows_of(add_up_features(weights_)), rows_of(grad_)));
    }
    if (folded_grad) add_to_dfeatures(weights_, *folded_grad);
    const Graph reversed = graph_.reversed();
    add_up_by_sources(reversed, weights_, grad_, "dv");
    additive_ ? derive_additive(*additive_, reversed) : derive_dots(reversed);
    if (dfeatures_) write_dfeatures(*dfeatures_);
  }

 private:
  /// From the gradients of the weights after their gains, it leaves those weights, and the scores'
  /// gradients.
  void go_through_softmax() const {
    const Elements weights = packed(call_.input("weights"));
    const std::optional<Elements> grad_weights = packed_if_any("grad_weights");
    const std::optional<Elements> dgains =
        call_.has("dgains") ? std::optional(room_for_edges("dgains")) : std::nullopt;
    const auto work = [&](const Piece& piece, const Stretch& stretch, Scratch& scratch) {
      const int64_t count = piece.entries * heads;
      std::byte* own = at(weights_, piece);
      std::byte* values = at(dscores_, piece);
      std::byte* gains = scratch.room(2 * piece.entries, entry_bytes_);
      std::byte* spare = gains + piece.entries * entry_bytes_;
      pick(weights, piece, own);
      if (dgains) {
        convert({values, dtype}, count, dtype, spare);
        update(dtype, spare, own, count, std::multiplies());
        place(spare, piece, *dgains);
      }
      if (gains_) {
        pick(*gains_, piece, gains);
        update(dtype, values, gains, count, std::multiplies());
      }
      if (grad_weights) {
        pick(*grad_weights, piece, spare);
        add_to(values, spare, count, dtype);
      }
      kernels.softmax_backward(stretch, heads, own, scale, values, spare);
      if (gains_) update(dtype, own, gains, count, std::multiplies());
    };
    for_whole_rows(lines_, kSoftmaxCost * heads, work);
  }

  void add_up_by_sources(const Graph& reversed, const Tensor& weights, const Elements& x,
                         const char* output) const {
    const Elements out = room_for(call_, output);
    add_up(reversed.lines(), {Strip(weights.bytes(), dtype), reversed.order()}, rows_of(x),
           rows_of(out));
    deliver(call_, output, out);
  }

  void derive_dots(const Graph& reversed) const {
    const Elements q = plain(call_.input("q"));
    add_up_by_sources(reversed, dscores_, q, "dk");
    const std::optional<Tensor> of_features = find_sums(dscores_, "k", keys_, "dq");
    if (!keys_ || !of_features) return;
    if (call_.has("dkey_map")) {
      deliver(call_, "dkey_map", keys_->map_gradient(rows_of(*of_features), rows_of(q)));
    }
    if (dfeatures_) add_to_dfeatures(dscores_, keys_->fold(rows_of(q)));
  }

  void derive_additive(const AdditiveScores& additive, const Graph& reversed) const {
    const Strip dscores(dscores_.bytes(), dtype);
    AdditiveScores::Extras extras{call_.has("dscore_vector"), call_.has("dkey_map"),
                                  dfeatures_ ? dfeatures_->bytes() : nullptr};
    const Elements dq = room_for(call_, "dq");
    additive.derive(graph_, true, graph_.order(), {dscores}, rows_of(dq), extras);
    deliver(call_, "dq", dq);
    if (extras.dscore_vector) deliver(call_, "dscore_vector", *extras.dscore_vector);
    if (extras.dkey_map) deliver(call_, "dkey_map", *extras.dkey_map);

    const int64_t mapped = call_.has("key_map") ? lines_.entries : 0;
    const Buffer<int32_t> own_edges(mapped);
    pick_rows(graph_.order(), reversed.order(), mapped, sizeof(int32_t), own_edges.data());
    const Elements dk = room_for(call_, "dk");
    extras = {};
    additive.derive(reversed, false, own_edges.data(), {dscores, reversed.order()}, rows_of(dk),
                    extras);
    deliver(call_, "dk", dk);
  }

  /// Each entry gains its numbers times its target's folded heads.
  void add_to_dfeatures(const Tensor& numbers, const Tensor& folded) const {
    if (!dfeatures_) return;
    const Rows of_targets = rows_of(folded);
    const Rows out = rows_of(*dfeatures_);
    const auto work = [&](const Piece& piece, const Stretch& stretch, Scratch&) {
      for (int64_t row = 0; row < stretch.rows; ++row) {
        const int64_t entry = piece.entry + stretch.starts[row];
        const int64_t count = stretch.starts[row + 1] - stretch.starts[row];
        kernels.multiply({numbers.bytes() + entry * entry_bytes_, count, heads, heads, 1},
                         {of_targets.at(piece.row + row), of_targets.head_stride, 0, 1, features},
                         out.from(entry), Write::kAdd);
      }
    };
    for_whole_rows(lines_, heads * features, work);
  }

  void write_dfeatures(const Tensor& by_targets) const {
    const Elements out = room_for_edges("dedge_features");
    for_whole_rows(lines_, features, [&](const Piece& piece, const Stretch&, Scratch&) {
      place(rows_of(by_targets).at(piece.entry), piece, out);
    });
    deliver(call_, "dedge_features", out);
  }

  Elements grad_;
  Tensor weights_;
  Tensor dscores_;
  std::optional<Tensor> dfeatures_;
};

}  // namespace

void run_edges(Call& call, const Kernels& kernels) {
  ForwardEdges(call, kernels).run();
}

void run_edges_backward(Call& call, const Kernels& kernels) {
  BackwardEdges(call, kernels).run();
}

}  // namespace oarlock::cpu::gather
