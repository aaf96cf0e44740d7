// attention_weights. A task takes a few rows from their scores to their results while those are in
// cache, so it lists their pairs itself.
#include <algorithm>
#include <bit>
#include <optional>

#include "backends/cpu/gather/key_tiles.h"
#include "backends/cpu/gather/operators.h"
#include "base/parallel.h"
#include "core/floats.h"
#include "core/layout.h"
#include "ops/attention/weights_problem.h"

namespace oarlock::cpu::gather {
namespace {

using attention::WeightsProblem;

constexpr int64_t kPairsAtOnce = 2048;
constexpr int64_t kMostPairsAtOnce = 1 << 17;
constexpr int64_t kTileRows = 16;
/// The backward pass cuts a head's rows into lots until there are this many tasks.
constexpr int64_t kEnoughTasks = 16;

/// One head of a [B, H, L, D] array.
Rows head_rows(const TensorView& view, int64_t batch, int64_t head) {
  const int64_t item = view.size() == 0 ? 0 : view.dtype().bytes();
  const Dims& strides = view.strides();
  return {const_cast<std::byte*>(view.bytes()) + (batch * strides[0] + head * strides[1]) * item,
          strides[2] * item, 0, 1, view.shape()[3]};
}

/// One head of a [B, H, nnz] array.
Strip head_strip(const TensorView& view, int64_t batch, int64_t head) {
  const int64_t steps = batch * view.strides()[0] + head * view.strides()[1];
  return {view.bytes() + steps * view.dtype().bytes(), view.dtype(), view.strides()[2]};
}

template <class T>
void scale_by(double factor, T* values, int64_t count) {
  std::transform(values, values + count, values,
                 [own = static_cast<T>(factor)](T value) { return value * own; });
}

struct WeightsCall : Passes, WeightsProblem {
  WeightsCall(const Call& call, const Kernels& kernels)
      : Passes(kernels, sum_type(call.dtype)),
        WeightsProblem(call),
        q(plain(call.input("q"))),
        k(plain(call.input("k"))) {
    if (relative_bias) table = packed(call.input("relative_bias"));
    const bool has_long_runs = pairs >= 4 * runs && pairs >= kTileRows * queries;
    if (has_long_runs && queries >= kTileRows / 2 && k.size() > 0)
      strips = keys_in_strips(*this, k);
  }

  [[nodiscard]] int threads() const {
    const auto all_pairs = static_cast<double>(batches * heads) * static_cast<double>(pairs);
    return threads_for(all_pairs * (8 + static_cast<double>(head_size) / 8));
  }
  [[nodiscard]] int64_t rows_at_once() const {
    if (strips) return kTileRows;
    return std::clamp<int64_t>(kPairsAtOnce / (pairs / std::max<int64_t>(queries, 1) + 1), 1, 256);
  }

  Elements q;
  Elements k;
  std::optional<Elements> table;
  /// If tiles may pay.
  std::optional<Tensor> strips;
};

/// Some rows of one head, with the pairs that no option hides.
template <class T>
class WeightedRows {
 public:
  explicit WeightedRows(const WeightsCall& call) : tile(call), call_(call) {}

  /// Takes rows from `first` on, until it has enough pairs, and finds their weights.
  void weigh(int64_t batch, int64_t head, int64_t first, int64_t end) {
    list_pairs(batch, head, first, end);
    const int64_t count = stretch.entries;
    weights = for_weights_.room<T>(count);
    spare = for_spare_.room<T>(count);
    const Rows q = head_rows(call_.q, batch, head).from(first);
    const int64_t kv_head = head / call_.heads_per_kv;
    is_tiled = call_.strips && tile.cover(stretch, call_.keys);
    if (call_.strips && is_tiled) {
      tile.dots(q, head_rows(*call_.strips, batch, kv_head), weights);
      scale_by(call_.scale, weights, count);
    } else {
      auto* own = for_own_.room<int32_t>(count);
      number_rows(stretch, own);
      stretch.own = own;
      call_.kernels.dots(stretch, q, head_rows(call_.k, batch, kv_head), call_.scale, weights,
                         Write::kSet);
    }
    if (call_.softcap) {
      slopes = for_slopes_.room<T>(count);
      call_.kernels.cap(*call_.softcap, count, weights, slopes);
    }
    if (call_.bias != nullptr) {
      read(head_strip(*call_.bias, batch, head), spare);
      add_to(weights, spare, count, call_.dtype);
    }
    if (call_.table) {
      const T* table = call_.table->template data<T>() + head * call_.table->shape()[1];
      for_each_entry([&](int64_t pair, int32_t entry) { weights[pair] += table[entry]; });
    }
    call_.kernels.softmax(stretch, 1, weights, spare);
  }

  /// Calls visit(pair, its entry of the relative bias).
  template <class Visit>
  void for_each_entry(const Visit& visit) const {
    const attention::RelativeBias& table = call_.relative_bias.value();
    for (int64_t row = 0; row < stretch.rows; ++row) {
      const int32_t position = table.queries[static_cast<int32_t>(first_row_ + row)];
      for (int64_t pair = starts_[row]; pair < starts_[row + 1]; ++pair) {
        const int32_t other = table.keys[static_cast<int32_t>(stretch.others[pair])];
        visit(pair, attention::entry_for(position, other, table.middle));
      }
    }
  }

  /// The pairs' values, from a head's.
  void read(const Strip& of_head, T* to) const {
    if (is_whole()) return convert(of_head.from(first_place_), stretch.entries, call_.dtype, to);
    convert_at(of_head, listed_.places.data(), stretch.entries, call_.dtype, to);
  }

  /// The reverse, with zeros for hidden pairs and, after the last row, for the rest of the head.
  void write(const T* from, const Strip& of_head) {
    const bool is_last = first_row_ + stretch.rows == call_.queries;
    const int64_t count = end_place_ - first_place_;
    if (!is_whole()) {
      T* all = for_spreading_.room<T>(count);
      std::fill_n(all, count, T{0});
      scatter_at(from, listed_.places.data(), stretch.entries, call_.dtype, all, first_place_);
      from = all;
    }
    const Strip to = of_head.from(first_place_);
    if (is_half(to.dtype)) {
      call_.all.narrow(reinterpret_cast<const float*>(from), count, to.dtype, to.writable());
    } else {
      std::copy_n(from, count, static_cast<T*>(to.writable()));
    }
    const int64_t rest = is_last ? (call_.pairs - end_place_) * to.dtype.bytes() : 0;
    std::fill_n(static_cast<std::byte*>(to.from(count).writable()), rest, std::byte{});
  }

  Stretch stretch{};
  KeyTile tile;
  bool is_tiled = false;
  T* weights = nullptr;
  T* slopes = nullptr;
  /// As long as those.
  T* spare = nullptr;

 private:
  [[nodiscard]] bool is_whole() const { return stretch.entries == end_place_ - first_place_; }

  void list_pairs(int64_t batch, int64_t head, int64_t first, int64_t end) {
    listed_.count = 0;
    starts_.assign(1, 0);
    first_row_ = first;
    first_place_ = end_place_ = call_.first_place(batch, head, first);
    for (int64_t row = first; row < end && listed_.count < kMostPairsAtOnce; ++row) {
      end_place_ = call_.list_row(batch, head, row, end_place_, listed_);
      starts_.push_back(listed_.count);
    }
    listed_.reserve(kAhead);
    stretch = {std::ssize(starts_) - 1, listed_.count, starts_.data(), listed_.keys.data()};
  }

  const WeightsCall& call_;
  attention::ListedPairs listed_;
  std::vector<int64_t> starts_;
  int64_t first_row_ = 0;
  int64_t first_place_ = 0;
  int64_t end_place_ = 0;
  Scratch for_own_;
  Scratch for_weights_;
  Scratch for_slopes_;
  Scratch for_spare_;
  Scratch for_spreading_;
};

template <class T>
void find_weights(const WeightsCall& call, const MutableTensorView& out) {
  const int64_t each = call.rows_at_once();
  const int64_t parts = ceil_div(call.queries, each);
  parallel_workers(call.batches * call.heads * parts, call.threads(), [&](TaskQueue& queue) {
    WeightedRows<T> rows(call);
    while (queue.take(kPiecesInARow)) {
      const int64_t batch = queue.task() / parts / call.heads;
      const int64_t head = queue.task() / parts % call.heads;
      const int64_t end = std::min((queue.task() % parts + 1) * each, call.queries);
      for (int64_t row = queue.task() % parts * each; row < end; row += rows.stretch.rows) {
        rows.weigh(batch, head, row, end);
        rows.write(rows.weights, head_strip(out, batch, head));
      }
    }
  });
}

/// A task is a lot of the rows of all the heads that share a key head. It has its own sums for dk.
template <class T>
class WeightsBackward {
 public:
  WeightsBackward(Call& call, const WeightsCall& own)
      : call_(call),
        own_(own),
        units_(own.batches * own.kv_heads),
        lots_(count_lots()),
        stride_(own.padded(own.head_size)),
        dq_(own.room_for(call, "dq")),
        dk_(lots_, element_count({units_, own.keys, stride_}), own.dtype),
        reach_(own.relative_bias && call.has("drelative_bias") ? own.relative_bias->reach() : 0),
        dtables_(element_count({own.batches, own.heads, lots_, reach_})) {
    if (call.has("dbias")) dscores_.emplace(own.dtype, Dims{own.batches, own.heads, own.pairs});
  }

  void run() {
    std::vector<std::byte*> sums(lots_);
    parallel_for(lots_, own_.threads(), [&](int64_t lot) { sums[lot] = dk_.start(lot); });
    parallel_workers(units_ * lots_, own_.threads(), [&](TaskQueue& queue) {
      WeightedRows<T> rows(own_);
      Scratch scratch;
      while (queue.take()) {
        // The last rows first, as they have most pairs in a causal pattern.
        const int64_t lot = lots_ - 1 - queue.task() / units_;
        const int64_t unit = queue.task() % units_;
        const Rows all{sums[lot], stride_ * int64_t{sizeof(T)}, 0, 1, own_.head_size};
        for (int64_t turn = 0; turn < own_.heads_per_kv; ++turn) {
          derive_lot(unit / own_.kv_heads, unit % own_.kv_heads * own_.heads_per_kv + turn, lot,
                     all.from(unit * own_.keys), rows, scratch);
        }
      }
    });
    own_.deliver(call_, "dq", dq_);
    own_.deliver(call_, "dk",
                 dk_.total().with_layout({units_ * own_.keys, own_.head_size}, {stride_, 1}));
    if (dscores_) write_dbias(*dscores_);
    if (own_.relative_bias && reach_ > 0) {
      own_.relative_bias->write_gradient(dtables_, lots_, call_.output("drelative_bias"));
    }
  }

 private:
  /// A lot must have several pairs for each key whose sums it clears and adds.
  [[nodiscard]] int64_t count_lots() const {
    const int64_t most = std::min(kEnoughTasks / std::max<int64_t>(units_, 1),
                                  own_.pairs * own_.heads_per_kv / (4 * own_.keys + kPairsAtOnce));
    return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
  }

  void derive_lot(int64_t batch, int64_t head, int64_t lot, const Rows& dk, WeightedRows<T>& rows,
                  Scratch& scratch) {
    const Dims shape{own_.batches, own_.heads, own_.queries, own_.head_size};
    const Rows dq = head_rows(dq_.with_layout(shape, row_major_strides(shape)), batch, head);
    const Rows q = head_rows(own_.q, batch, head);
    const Rows k = head_rows(own_.k, batch, head / own_.heads_per_kv);
    const int64_t end = own_.queries * (lot + 1) / lots_;
    for (int64_t row = own_.queries * lot / lots_; row < end; row += rows.stretch.rows) {
      stop_if_interrupted();
      rows.weigh(batch, head, row, std::min(end, row + own_.rows_at_once()));
      const Stretch& stretch = rows.stretch;
      T* values = scratch.room<T>(stretch.entries);
      rows.read(head_strip(call_.input("grad"), batch, head), values);
      own_.kernels.softmax_backward(stretch, 1, rows.weights, 1, values, rows.spare);
      if (dscores_) rows.write(values, head_strip(*dscores_, batch, head));
      if (own_.relative_bias && reach_ > 0) {
        double* dtable = &dtables_[((batch * own_.heads + head) * lots_ + lot) * reach_];
        const int32_t first = own_.relative_bias->first_entry;
        rows.for_each_entry(
            [=](int64_t pair, int32_t entry) { dtable[entry - first] += values[pair]; });
      }
      if (rows.slopes != nullptr) {
        std::transform(values, values + stretch.entries, rows.slopes, values, std::multiplies());
      }
      scale_by(own_.scale, values, stretch.entries);
      if (rows.is_tiled && rows.tile.derive(values, q.from(row), k, dq.from(row), dk)) continue;
      own_.kernels.add_up(stretch, values, k, dq.from(row));
      own_.kernels.scatter(stretch, values, q.from(row), dk);
    }
  }

  /// The heads and items that share a bias add up in their order.
  void write_dbias(const Tensor& dscores) const {
    const Dims& shape = call_.result("dbias").type.shape;
    if (element_count(shape) == dscores.size()) return own_.deliver(call_, "dbias", dscores);
    const Tensor sums = zeros(own_.dtype, shape);
    const TensorView spread = broadcast_to(TensorView(sums), dscores.shape());
    parallel_parts(own_.pairs, kPairsAtOnce, own_.threads(), [&](int64_t first, int64_t end) {
      for (int64_t flat = 0; flat < own_.batches * own_.heads; ++flat) {
        const auto of = [&](const TensorView& all) {
          return head_strip(all, flat / own_.heads, flat % own_.heads).from(first);
        };
        add_to(of(spread).writable(), of(dscores).data, end - first, own_.dtype);
      }
    });
    own_.deliver(call_, "dbias", sums);
  }

  Call& call_;
  const WeightsCall& own_;
  int64_t units_;
  int64_t lots_;
  int64_t stride_;
  Elements dq_;
  LotSums dk_;
  int64_t reach_;
  std::vector<double> dtables_;
  std::optional<Tensor> dscores_;
};

}  // namespace

void run_weights(Call& call, const Kernels& kernels) {
  const WeightsCall own(call, kernels);
  const MutableTensorView out = call.output("weights");
  own.dtype == kFloat32 ? find_weights<float>(own, out) : find_weights<double>(own, out);
}

void run_weights_backward(Call& call, const Kernels& kernels) {
  const WeightsCall own(call, kernels);
  if (own.dtype == kFloat32) {
    WeightsBackward<float>(call, own).run();
  } else {
    WeightsBackward<double>(call, own).run();
  }
}

}  // namespace oarlock::cpu::gather
