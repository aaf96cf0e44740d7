#include "backends/cpu/gather/stretches.h"

#include <algorithm>

#include "base/parallel.h"

namespace oarlock::cpu::gather {
namespace {

/// A row is cut only this many entries apart, so its bits do not depend on the other rows.
constexpr int64_t kRowPart = 1024;
constexpr int64_t kNumbersPerPiece = 1 << 16;

}  // namespace

Pieces::Pieces(const sparse::Compressed& lines, int64_t width, LongRows long_rows) {
  const int64_t work = lines.weight(lines.rows);
  threads = threads_for(static_cast<double>(work) * (2 + static_cast<double>(width) / 4));
  const int64_t step = std::clamp<int64_t>(kNumbersPerPiece / (width + 1), 16, 2 * kRowPart);
  for (int64_t row = 0; row < lines.rows;) {
    const int64_t first = lines.offsets[row];
    const int64_t limit = lines.weight(row) + step;
    const int64_t end = sparse::last_row_within(row, std::min(row + step, lines.rows), limit,
                                                [&](int64_t tried) { return lines.weight(tried); });
    if (end > row) {
      all.push_back({row, end - row, first, lines.offsets[end] - first, -1});
      row = end;
      continue;
    }
    const int64_t length = lines.length(row);
    const int64_t part = long_rows == LongRows::kCut ? kRowPart : length;
    for (int64_t done = 0; done < length; done += part) {
      all.push_back(
          {row, 1, first + done, std::min(part, length - done), done > 0 ? carries++ : -1});
    }
    ++row;
  }
}

Stretch StretchReader::rows_of(const Piece& piece) {
  auto* starts = starts_.room<int64_t>(piece.rows + 1);
  lines_.offsets.visit([&](const auto* offsets) {
    for (int64_t row = 1, rows = piece.rows, first = piece.entry; row < rows; ++row) {
      starts[row] = offsets[piece.row + row] - first;
    }
  });
  starts[0] = 0;
  starts[piece.rows] = piece.entries;
  return {piece.rows, piece.entries, starts};
}

Stretch StretchReader::entries_of(const Piece& piece) {
  Stretch stretch = rows_of(piece);
  auto* others = others_.room<int64_t>(piece.entries + kAhead);
  const int64_t count = std::min(piece.entries + kAhead, lines_.entries - piece.entry);
  if (!kernels_.read_indices(lines_.indices.strip().from(piece.entry), count, lines_.columns,
                             others)) {
    throw OutOfRange{};
  }
  std::fill(others + count, others + piece.entries + kAhead, 0);
  stretch.others = others;
  return stretch;
}

Stretch StretchReader::pairs_of(const Piece& piece) {
  Stretch stretch = entries_of(piece);
  auto* own = own_.room<int32_t>(piece.entries);
  number_rows(stretch, own);
  stretch.own = own;
  return stretch;
}

void number_rows(const Stretch& stretch, int32_t* own) {
  // Most short rows end within one round of stores, so that the loop's exit is predictable.
  constexpr int kRound = kWidestVectorBytes / sizeof(int32_t);
  for (int64_t row = 0; row < stretch.rows; ++row) {
    int64_t entry = stretch.starts[row];
    do {
      std::fill_n(own + entry, kRound, static_cast<int32_t>(row));
      entry += kRound;
    } while (entry < stretch.starts[row + 1]);
  }
}

}  // namespace oarlock::cpu::gather
