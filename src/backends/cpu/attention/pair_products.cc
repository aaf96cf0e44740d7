// compute="bfloat16": the panel path's products from pairs of bfloat16, for the sets that have
// those.
//
// A product pairs its operands along the dimension that it sums. Along a vector, they lie so
// already. Across keys, two keys' vectors are zipped for each chunk anew, which costs a few percent
// and serves any list of keys.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <string>

#include "backends/cpu/adding.h"
#include "backends/cpu/attention/products.h"
#include "backends/cpu/attention/row_products.h"
#include "backends/cpu/attention/softmax.h"
#include "backends/cpu/attention/thin_products.h"

#if defined(OARLOCK_TARGET_AMX)
#include "backends/cpu/attention/matrix_unit.h"
#else
#include "backends/cpu/attention/pair_unit.h"
#endif

namespace oarlock::cpu::OARLOCK_FLOAT_SET {
template <class Storage>
void attention_forward(Call& call, LentProducts<Storage> lent);
template <class Storage>
void attention_backward(Call& call, LentProducts<Storage> lent);
void find_top_keys(Call& call, MakeProducts<BFloat16> make);
}  // namespace oarlock::cpu::OARLOCK_FLOAT_SET

OARLOCK_BEGIN_TARGET
namespace {

/// Pairs each of `width` values with the other row's, and pads them with zeros to two vectors. A
/// second row that is missing has zeros.
template <bool kOnlyFinite, class Element>
OARLOCK_INLINE void zip_rows(const Element* first, const Element* second, int width, Pair* to) {
  const auto add = [&](int column, int count) __attribute__((always_inline)) {
    Pairs a = read_pairs(first + column, count);
    Pairs b = second != nullptr ? read_pairs(second + column, count) : Pairs{};
    if (kOnlyFinite) {
      a = finite_part(a);
      b = finite_part(b);
    }
    store(to + column, zip<0>(a, b));
    store(to + column + kLanes<float>, zip<kLanes<float>>(a, b));
  };
  int column = 0;
  for (; column + kPairedValues <= width; column += kPairedValues) {
    add(column, kPairedValues);
  }
  if (column < width) add(column, width - column);
}

/// Zips row_at(0) with row_at(1), and so on, for `count` rows.
template <bool kOnlyFinite, class RowAt>
OARLOCK_INLINE void zip_all(RowAt row_at, int count, int width, Pair* to, int64_t stride) {
  for (int row = 0; row + 1 < count; row += 2, to += stride) {
    const auto* second = row_at(row + 1);
    if (second == nullptr) __builtin_unreachable();
    zip_rows<kOnlyFinite>(row_at(row), second, width, to);
  }
  if (count % 2 != 0) zip_rows<kOnlyFinite>(row_at(count - 1), decltype(row_at(0)){}, width, to);
}

/// Whether it is NaN or infinite as a bfloat16.
inline bool is_stray(float value) {
  return !std::isfinite(static_cast<float>(BFloat16(value)));
}

template <class Storage>
class PairProducts : public PanelProducts<Storage> {
 public:
  PairProducts(const ProductSizes& in, Direction direction)
      : sides_{SideData(in.head_size, kKeys, direction),
               SideData(in.value_size, kValues, direction)},
        unit_(std::max(in.head_size, in.value_size)),
        key_pairs_(KeyChunk::kCapacity / 2,
                   skewed_stride<Pair>(std::max(sides_[kKeys].stride, sides_[kValues].stride))),
        weight_pairs_(KeyChunk::kCapacity, kLanes<float>),
        // A recount, which has no values, is for the top itself.
        slack_(in.value_size > 0 ? PairUnit::kSlack : 0) {}

  void start_group(const KeyTable<Storage>& table, int64_t, KeyRange) override {
    sides_[kKeys].loader.choose(table.keys);
    sides_[kValues].loader.choose(table.values);
  }

  void take_rows(Side side, const float* rows) override {
    SideData& own = sides_[side];
    own.rows = rows;
    if (own.has_columns) make_columns(own, rows, own.padded_width(), own.padded_width());
    if (own.zips_rows) zip_panel(own);
  }

  bool take_stored_rows(Matrix<const Storage> rows) override {
    make_columns(sides_[kKeys], rows.data, rows.row_stride, sides_[kKeys].width);
    return true;
  }

  void take_step(const Step& step) override {
    step_ = step;
    unit_.start_step();
    for (SideData& own : sides_) {
      own.vectors = own.loader.load_rows(step.chunk->keys.data(), step.chunk->count);
    }
  }

  void dot(Side side, float factor, float* dots) override {
    const SideData& own = sides_[side];
    const Pair* const* keys = vectors_as_pairs(own);
    with_vectors<float>(*step_.band, [&](auto vectors) {
      unit_.dot<vectors>(keys, step_.chunk->count, &own.columns[lane()], ceil_div(own.width, 2),
                         factor, dots, step_.upcoming);
    });
  }

  void absorb(float* scores, float* tops, float* totals) override {
    with_vectors<float>(*step_.band, [&](auto vectors) {
      absorb_chunk<vectors, Exp::kRough>(*step_.chunk, scores, tops, totals, keep_, slack_);
    });
  }

  void differentiate(const float* lse, const float* means, float* scores,
                     float* dweights) override {
    with_vectors<float>(*step_.band, [&](auto vectors) {
      differentiate_chunk<vectors, Exp::kRough>(*step_.chunk, lse, means, scores, dweights);
    });
  }

  void add_to_panel(Side side, const float* weights, bool uses_masks, float* columns) override {
    const SideData& own = sides_[side];
    const int count = step_.chunk->count;
    // The products read down its columns.
    const int64_t stride = skewed_stride<Pair>(own.stride);
    const auto vector_at = [vectors = own.vectors](int key) { return vectors[key]; };
    if (uses_masks) {
      zip_all<true>(vector_at, count, own.width, key_pairs_.data(), stride);
    } else {
      zip_all<false>(vector_at, count, own.width, key_pairs_.data(), stride);
    }
    const int zipped = ceil_div(count, 2);
    const int pairs = round_up(zipped, PairUnit::kKeyPairStep);
    std::fill_n(&key_pairs_[zipped * stride], (pairs - zipped) * stride, Pair{});
    std::fill_n(&weight_pairs_[zipped * kLine], (pairs - zipped) * kLine, Pair{});
    as_words(weights);
    with_vectors<float>(*step_.band, [&](auto vectors) {
      unit_.add_to_panel<vectors>(weight_pairs_.data(), key_pairs_.data(), stride, pairs, keep_,
                                  columns + lane(), own.width, step_.upcoming);
    });
    if (!uses_masks) return;
    for (int key = 0; key < count; ++key) {
      for_each_stray(own.vectors[key], own.width, [&](int column, float value) {
        for (int row = 0; row < step_.band->rows; ++row) {
          if (!is_pair(key, row)) continue;
          columns[column * kLine + lane() + row] += weights[key * kLine + row] * value;
        }
      });
    }
  }

  void read_sums(const float* columns, int stride, float* rows) const override {
    transpose_matrix(columns, stride, kPanelRows<float>, rows);
  }

  void add_to_keys(Side side, const float* weights, int first, int count, bool /*uses_masks*/,
                   float* const* gradients) override {
    const SideData& own = sides_[side];
    const int rows = step_.band->rows;
    weights += first * kLine;
    for (int64_t key = 0; key < count; ++key) {
      store(&weight_pairs_[key * kLanes<float>], read_pairs(weights + key * kLine, rows));
    }
    unit_.add_to_keys(weight_pairs_.data(), count, &own.row_pairs[lane() / 2 * own.stride],
                      ceil_div(rows, 2), own.stride, own.width, gradients, step_.upcoming);
    for (int row = 0; own.has_strays && row < rows; ++row) {
      for_each_stray(own.row(lane() + row), own.width, [&](int column, float value) {
        for (int key = 0; key < count; ++key) {
          if (is_pair(first + key, row))
            gradients[key][column] += weights[key * kLine + row] * value;
        }
      });
    }
  }

  void find_means(const float* out, float factor, float* means) override {
    const SideData& own = sides_[kValues];
    for (int64_t row = 0; row < kLine; ++row) {
      means[row] = dot_rows(own.row(row), out + row * own.padded_width(), own.width, factor);
    }
  }

 protected:
  /// A line for each two keys.
  const void* as_words(const float* weights) {
    with_vectors<float>(*step_.band, [&](auto vectors) {
      zip_all<false>([weights](int key) { return weights + key * kLine; }, step_.chunk->count,
                     vectors * kLanes<float>, weight_pairs_.data(), kLine);
    });
    return weight_pairs_.data();
  }

  Floats keep_[kPanelVectors] = {splat(1.0F), splat(1.0F)};
  Step step_{};

 private:
  static constexpr int64_t kLine = kPanelRows<float>;
  /// The band of a panel's last rows starts halfway, and a unit may read a whole panel from there.
  static constexpr int64_t kRowPairs = kLine / 2 + kLine / 4;

  struct SideData {
    SideData(int width, Side side, Direction direction)
        : width(width),
          stride(round_up(width, kPairedValues)),
          has_columns(takes_dots(direction, side)),
          zips_rows(adds_to_keys(direction, side)),
          loader(width),
          columns(has_columns ? stride / 2 : 0, kLine),
          row_pairs(zips_rows ? kRowPairs : 0, stride),
          copies(has_columns && !is_read_in_place() ? KeyChunk::kCapacity : 0, stride / 2) {
      if (zips_rows) std::fill_n(row_pairs.data(), kRowPairs * stride, Pair{});
    }

    [[nodiscard]] bool is_read_in_place() const {
      return std::is_same_v<Storage, BFloat16> && width % 2 == 0 && !PairUnit::kTakesBlocks;
    }
    [[nodiscard]] int padded_width() const { return round_up(width, kLanes<float>); }
    [[nodiscard]] const float* row(int64_t index) const { return rows + index * padded_width(); }

    int width;
    /// The values in a row of whole vectors of pairs.
    int64_t stride;
    bool has_columns;
    bool zips_rows;
    RowLoader<Storage> loader;
    /// The panel's rows: as they came, as a panel matrix of pairs, and zipped without their strays.
    const float* rows = nullptr;
    Buffer<Pair> columns;
    Buffer<Pair> row_pairs;
    bool has_strays = false;
    /// The chunk's vectors: as they came, and as pairs if those cannot be read in place.
    const Storage* const* vectors = nullptr;
    Buffer<Pair> copies;
  };

  [[nodiscard]] int64_t lane() const { return step_.band->first_row % kLine; }

  [[nodiscard]] bool is_pair(int key, int row) const {
    return (step_.chunk->rows[key] >> row & 1) != 0;
  }

  /// A weight of zero would not keep these from the other half of a pair. So the products leave
  /// them out, and they are added one by one.
  template <class Element, class Visit>
  static void for_each_stray(const Element* values, int width, const Visit& visit) {
    for (int column = 0; column < width; ++column) {
      if (is_stray(values[column])) visit(column, values[column]);
    }
  }

  template <class Element>
  static void make_columns(SideData& own, const Element* rows, int64_t stride, int width) {
    for (int64_t first = 0; first < kLine; first += kLanes<float>) {
      for (int column = 0; column < width; column += kPairedValues) {
        Floats square[kLanes<float>];
        OARLOCK_UNROLL
        for (int row = 0; row < kLanes<float>; ++row) {
          square[row] =
              Floats(read_pairs(rows + (first + row) * stride + column, width - column).bits);
        }
        store_transposed(square, &own.columns[column / 2 * kLine + first], kLine);
      }
    }
  }

  static void zip_panel(SideData& own) {
    const int padded = own.padded_width();
    zip_all<true>([&own](int row) { return own.row(row); }, kLine, padded, own.row_pairs.data(),
                  own.stride);
    // Doubling overflows whatever rounds to infinity.
    Floats probe{};
    for (int64_t place = 0; place < kLine * padded; place += kLanes<float>) {
      probe += nan_unless_finite(load(own.rows + place) * 2);
    }
    own.has_strays = any_nonzero(probe);
  }

  const Pair* const* vectors_as_pairs(const SideData& own) {
    const int count = step_.chunk->count;
    if (own.is_read_in_place()) {
      for (int key = 0; key < count; ++key) {
        pair_rows_[key] = reinterpret_cast<const Pair*>(own.vectors[key]);
      }
      return pair_rows_.data();
    }
    const int width = own.width;
    for (int key = 0; key < count; ++key) {
      const Storage* from = own.vectors[key];
      Pair* to = &own.copies[key * (own.stride / 2)];
      pair_rows_[key] = to;
      for (int column = 0; column < width; column += kPairedValues) {
        store(to + column / 2, read_pairs(from + column, width - column));
      }
    }
    return pair_rows_.data();
  }

  std::array<SideData, 2> sides_;
  PairUnit unit_;
  Buffer<Pair> key_pairs_;
  Buffer<Pair> weight_pairs_;
  std::array<const Pair*, KeyChunk::kCapacity> pair_rows_{};
  float slack_;
};

#if !defined(OARLOCK_TARGET_AMX)
/// As FloatWords.
struct PairWords {
  static constexpr int kValuesOfWord = 2;
  using Value = BFloat16;

  template <class Storage>
  static OARLOCK_INLINE Words along_row(const Storage* from, int count) {
    return Words(read_pairs(from, count).bits);
  }
  template <class Storage>
  static OARLOCK_INLINE std::array<Words, 2> across_keys(const Storage* const* rows, int column,
                                                         int count) {
    const Pairs a = read_pairs(rows[0] + column, count);
    const Pairs b = read_pairs(rows[1] + column, count);
    return {Words(zip<0>(a, b).bits), Words(zip<kLanes<float>>(a, b).bits)};
  }
  static OARLOCK_INLINE Floats step(Words a, Words b, Floats sums) {
    return multiply_add(Pairs{Pairs::Bits(a)}, Pairs{Pairs::Bits(b)}, sums);
  }
};
#endif

template <class Storage>
std::unique_ptr<PanelProducts<Storage>> make_products(const ProductSizes& in, Direction direction) {
#if !defined(OARLOCK_TARGET_AMX)
  if (in.thin_rows > 0) {
    using Base = PairProducts<Storage>;
    if (direction == Direction::kForward) {
      return std::make_unique<ThinProducts<Storage, Base, PairWords, Direction::kForward>>(in);
    }
    return std::make_unique<ThinProducts<Storage, Base, PairWords, Direction::kBackward>>(in);
  }
#endif
  return std::make_unique<PairProducts<Storage>>(in, direction);
}

}  // namespace
OARLOCK_END_TARGET

namespace oarlock::cpu::OARLOCK_TARGET {
namespace {

template <class Storage>
LentProducts<Storage> lent_to(const Call& call) {
  if (call.attribute<std::string>("compute") != "bfloat16") return {};
  return {make_products<Storage>, make_products<BFloat16>};
}

}  // namespace

void add_bfloat16_attention(Backend& backend) {
  const auto forward = []<class T>(Call& call) {
    OARLOCK_FLOAT_SET::attention_forward<T>(call, lent_to<T>(call));
  };
  const auto backward = []<class T>(Call& call) {
    OARLOCK_FLOAT_SET::attention_backward<T>(call, lent_to<T>(call));
  };
  const auto choose = []<class T>(Call& call) {
    OARLOCK_FLOAT_SET::find_top_keys(call, lent_to<T>(call).of_rounded);
  };
  add_kernels<float, BFloat16>(
      backend, "sparse_attention", forward,
      {"compute", "pattern_of_key_heads", "key_range", "pattern=None", "relative_bias"});
  add_kernels<float, BFloat16>(backend, "sparse_attention_backward", backward,
                               {"compute", "pattern_of_key_heads", "key_range", "pattern=None",
                                "relative_bias", "dbias=None", "drelative_bias=None"});
  add_kernels<float, BFloat16>(backend, "selected_attention", forward, {"compute"});
  add_kernels<float, BFloat16>(backend, "selected_attention_backward", backward, {"compute"});
  add_kernels<float, BFloat16>(backend, "top_keys", choose, {"compute"});
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
