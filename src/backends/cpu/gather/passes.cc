#include "backends/cpu/gather/passes.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/parallel.h"
#include "core/call.h"
#include "core/floats.h"
#include "core/layout.h"

namespace oarlock::cpu::gather {
namespace {

constexpr int64_t kRowsAhead = 48;
constexpr int64_t kMostLots = 16;
constexpr int64_t kCopiedPerTask = 1 << 14;

/// Calls `copy` with the size of a row, as a constant if it is a usual one.
template <class Copy>
void with_row_size(int64_t bytes, const Copy& copy) {
  const auto as = [&]<int64_t... kSizes>() {
    return ((bytes == kSizes && (copy(std::integral_constant<int64_t, kSizes>()), true)) || ...);
  };
  if (!as.template operator()<4, 8, 16, 32, 64>()) copy(bytes);
}

bool is_vector(const Rows& rows, DType dtype) {
  return rows.heads == 1 && rows.width == 1 && rows.stride == dtype.bytes();
}

/// A row-major copy of a matrix whose columns are contiguous, in squares that stay in cache.
Tensor turned(const Kernels& kernels, const TensorView& matrix) {
  constexpr int64_t kSide = 64;
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  const int64_t stride = matrix.strides()[1];
  const int64_t item = matrix.dtype().bytes();
  Tensor copy(matrix.dtype(), matrix.shape());
  const int64_t across = ceil_div(columns, kSide);
  const int threads = threads_for(static_cast<double>(copy.size()));
  parallel_for(ceil_div(rows, kSide) * across, threads, [&](int64_t square) {
    const int64_t row = square / across * kSide;
    const int64_t column = square % across * kSide;
    kernels.transpose(matrix.bytes() + (column * stride + row) * item, stride,
                      std::min(kSide, columns - column), std::min(kSide, rows - row),
                      static_cast<int>(item), copy.bytes() + (row * columns + column) * item,
                      columns);
  });
  return copy;
}

}  // namespace

Rows rows_of(const TensorView& view) {
  const int64_t item = view.dtype().bytes();
  const bool has_heads = view.rank() == 3;
  const bool is_empty = view.size() == 0;
  return {const_cast<std::byte*>(view.bytes()), is_empty ? 0 : view.strides()[0] * item,
          has_heads && !is_empty ? view.strides()[1] * item : 0, has_heads ? view.shape()[1] : 1,
          view.shape()[view.rank() - 1]};
}

void pick_rows(const void* from, const int32_t* picks, int64_t count, int64_t bytes, void* to) {
  with_row_size(bytes, [=](auto size) {
    for (int64_t row = 0; row < count && size > 0; ++row) {
      const int32_t later = picks[std::min(row + kRowsAhead, count - 1)];
      prefetch_line<Cache::kFirst>(static_cast<const std::byte*>(from) + later * size);
      std::memcpy(static_cast<std::byte*>(to) + row * size,
                  static_cast<const std::byte*>(from) + picks[row] * size, size);
    }
  });
}

void place_rows(const void* from, const int32_t* places, int64_t count, int64_t bytes, void* to) {
  with_row_size(bytes, [=](auto size) {
    for (int64_t row = 0; row < count && size > 0; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + places[row] * size,
                  static_cast<const std::byte*>(from) + row * size, size);
    }
  });
}

RowSums::RowSums(const Pieces& pieces, const Rows& out, DType dtype)
    : pieces_(pieces), out_(out), carried_(dtype, {pieces.carries, out.heads, out.width}) {}

void RowSums::finish() const {
  for (const Piece& piece : pieces_.all) {
    for (int64_t head = 0; piece.carry >= 0 && head < out_.heads; ++head) {
      add_to(out_.at(piece.row, head), place_for(piece).at(0, head), out_.width, carried_.dtype());
    }
  }
}

std::byte* LotSums::start(int64_t lot) const {
  const int64_t bytes = all_.shape()[1] * all_.dtype().bytes();
  return std::fill_n(all_.bytes() + lot * bytes, bytes, std::byte{}) - bytes;
}

Elements LotSums::total() const {
  const int64_t lots = all_.shape()[0];
  const int64_t count = all_.shape()[1];
  const Strip all(all_.bytes(), all_.dtype());
  const int threads = threads_for(static_cast<double>((lots - 1) * count) / 2);
  parallel_parts(count, kCopiedPerTask / 4, threads, [&](int64_t first, int64_t end) {
    for (int64_t lot = 1; lot < lots; ++lot) {
      add_to(all.from(first).writable(), all.from(lot * count + first).data, end - first,
             all.dtype);
    }
  });
  return Elements(all_).with_layout({count}, {1});
}

Elements Passes::plain(const Elements& array) const {
  const int last = array.rank() - 1;
  const bool is_contiguous = array.shape()[last] <= 1 || array.strides()[last] == 1;
  return array.dtype() == dtype && is_contiguous ? array : packed(array);
}

Elements Passes::packed(const Elements& array) const {
  if (array.dtype() == dtype && is_row_major(array)) {
    return array.with_layout(array.shape(), row_major_strides(array.shape()));
  }
  const bool turns = array.rank() == 2 && array.strides()[0] == 1 && array.dtype() == dtype &&
                     dtype.bytes() <= int{sizeof(double)};
  return turns ? turned(all, array) : converted(array, dtype);
}

int64_t Passes::padded(int64_t width) const {
  return round_up(width, kWidestVectorBytes / dtype.bytes());
}

Elements Passes::room_for(Call& call, const char* output) const {
  Result& result = call.result(output);
  if (result.type.dtype != dtype) return Tensor(dtype, result.type.shape);
  return packed(call.memory(result, /*row_major=*/true));
}

void Passes::deliver(Call& call, const char* output, const Elements& values) const {
  const MutableTensorView to = call.memory(call.result(output), /*row_major=*/true);
  if (values.bytes() == to.bytes()) return;
  const Elements from = packed(values);
  const int threads = threads_for(static_cast<double>(to.size()));
  parallel_parts(to.size(), kCopiedPerTask, threads, [&](int64_t first, int64_t end) {
    std::byte* own = to.bytes() + first * to.dtype().bytes();
    if (is_half(to.dtype())) {
      all.narrow(from.data<float>() + first, end - first, to.dtype(), own);
    } else {
      convert(Strip(from.bytes(), dtype).from(first), end - first, to.dtype(), own);
    }
  });
}

const void* Passes::read(const Weights& weights, const Piece& piece, int64_t heads,
                         Scratch& scratch) const {
  const Strip own = weights.numbers.from(piece.entry * heads);
  if (weights.order == nullptr && own.is_plain(dtype)) return own.data;
  const int64_t bytes = heads * dtype.bytes();
  void* to = scratch.room(piece.entries, bytes);
  if (weights.order == nullptr) {
    convert(own, piece.entries * heads, dtype, to);
  } else {
    pick_rows(weights.numbers.data, weights.order + piece.entry, piece.entries, bytes, to);
  }
  return to;
}

void Passes::add_up(const Compressed& lines, const Weights& weights, const Rows& x,
                    const Rows& out) const {
  const Pieces pieces(lines, out.heads * out.width);
  const RowSums sums(pieces, out, dtype);
  parallel_workers(pieces.count(), pieces.threads, [&](TaskQueue& queue) {
    StretchReader reader(all, lines);
    Scratch scratch;
    Scratch terms;
    while (queue.take(kPiecesInARow)) {
      const Piece& piece = pieces.all[queue.task()];
      const void* own = read(weights, piece, out.heads, scratch);
      const Rows to = sums.place_for(piece);
      if (is_vector(x, dtype) && is_vector(out, dtype)) {
        kernels.add_up_vector(reader.rows_of(piece), lines.indices.strip().from(piece.entry),
                              lines.columns, own, x.data, to.data,
                              terms.room(piece.entries, dtype.bytes()));
      } else {
        kernels.add_up(reader.entries_of(piece), own, x, to);
      }
    }
  });
  sums.finish();
}

void Passes::dots(const Compressed& lines, const Rows& own, const Rows& x, double factor,
                  void* scores, Write write) const {
  const Pieces pieces(lines, x.heads * (x.width + 8));
  parallel_workers(pieces.count(), pieces.threads, [&](TaskQueue& queue) {
    StretchReader reader(all, lines);
    while (queue.take(kPiecesInARow)) {
      const Piece& piece = pieces.all[queue.task()];
      void* to = Strip(scores, dtype).from(piece.entry * x.heads).writable();
      kernels.dots(reader.pairs_of(piece), own.from(piece.row), x, factor, to, write);
    }
  });
}

Elements Passes::scatter(const Compressed& lines, const Weights& weights, const Rows& x) const {
  const Pieces pieces(lines, x.width);
  const int64_t stride = is_vector(x, dtype) ? 1 : padded(x.width);
  // A lot must have several entries for each row that it clears and adds. Threads share a power
  // of two evenly.
  const int64_t most = std::min(lines.entries / (6 * lines.columns + 1), pieces.count() / 8);
  const auto lots =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, kMostLots)));
  const LotSums sums(lots, element_count({lines.columns, stride}), dtype);
  parallel_for(lots, pieces.threads, [&](int64_t lot) {
    StretchReader reader(all, lines);
    Scratch scratch;
    const Rows out{sums.start(lot), stride * dtype.bytes(), 0, 1, x.width};
    const int64_t end = pieces.count() * (lot + 1) / lots;
    for (int64_t place = pieces.count() * lot / lots; place < end; ++place) {
      if (place % 64 == 63) stop_if_interrupted();
      const Piece& piece = pieces.all[place];
      const void* own = read(weights, piece, 1, scratch);
      if (stride == 1) {
        kernels.scatter_vector(reader.rows_of(piece), lines.indices.strip().from(piece.entry),
                               lines.columns, own, x.at(piece.row), out.data);
      } else {
        kernels.scatter(reader.entries_of(piece), own, x.from(piece.row), out);
      }
    }
  });
  return sums.total().with_layout({lines.columns, x.width}, {stride, 1});
}

void Passes::for_whole_rows(
    const Compressed& lines, int64_t width,
    const std::function<void(const Piece&, const Stretch&, Scratch&)>& work) const {
  const Pieces pieces(lines, width, LongRows::kWhole);
  parallel_workers(pieces.count(), pieces.threads, [&](TaskQueue& queue) {
    StretchReader reader(all, lines);
    Scratch scratch;
    while (queue.take(kPiecesInARow)) {
      const Piece& piece = pieces.all[queue.task()];
      work(piece, reader.rows_of(piece), scratch);
    }
  });
}

}  // namespace oarlock::cpu::gather
