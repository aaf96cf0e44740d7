#include "backends/cpu/elementwise/tiles.h"

#include <cstdlib>
#include <cstring>

#include "core/layout.h"

namespace oarlock::cpu::elementwise {
namespace {

// Shorter lines are gathered element by element, which costs less than a call for each.
constexpr int kShortestCopiedLine = 12;
constexpr int kPicksAhead = 6;
constexpr int64_t kMostPrefetchedBytes = 512;

alignas(kLargestItem) constexpr std::array<std::byte, kLargestItem> kZeroItem{};

}  // namespace

Course::Course(const Walked& walked, int rank) : array(walked.array) {
  const Dims& shape = array.shape();
  if (array.storage() == Storage::kCsr) {
    strides = broadcast_strides(shape, Dims{0, 1}.slice(2 - shape.size(), 2), rank);
    row_strides = broadcast_strides(shape, Dims{1, 0}.slice(2 - shape.size(), 2), rank);
    return;
  }
  strides = broadcast_strides(shape, array.values().strides(), rank);
  row_strides = broadcast_strides({}, {}, rank);
  if (walked.picks != nullptr && shape.size() == rank && shape[0] != 1) {
    picks.emplace(*walked.picks);
    pick_count = walked.picks->size();
  }
  if (!has_rows()) return;
  strides[rank - shape.size()] = 0;
  row_strides[rank - shape.size()] = shape[0] != 1 ? 1 : 0;
}

bool Course::is_transposed() const {
  const int64_t stride = std::abs(strides[strides.size() - 2]);
  return !has_rows() && stride != 0 && stride < std::abs(strides[strides.size() - 1]);
}

TileAccess::TileAccess(const Job& job, const Course& course)
    : kernels_(*job.kernels),
      course_(course),
      dtype_(job.dtype),
      values_(course.array.values()),
      stored_rows_(course.array.indices().size()),
      stride_(course.strides[course.strides.size() - 2]),
      step_(course.strides[course.strides.size() - 1]),
      row_step_(course.row_strides[course.strides.size() - 2]),
      staged_(kStretch + kSlack, dtype_.bytes()),
      spare_(kStretch, 3) {}

void TileAccess::go_to_plane(int64_t plane, const Dims& planes) {
  plane_start_ = offset_of(plane, planes, course_.strides);
  plane_row_ = offset_of(plane, planes, course_.row_strides);
}

Strip TileAccess::strip(int64_t start, int64_t step) const {
  if (start == kAbsent) return {kZeroItem.data(), dtype_, 0};
  return {values_.data + start * values_.dtype.bytes(), values_.dtype, step};
}

void TileAccess::prefetch_pick(int64_t pick, int64_t start, int columns) const {
  if (!course_.picks || pick >= course_.pick_count || course_.array.is_sparse()) return;
  const int64_t row_start = (*course_.picks)[pick] * course_.array.values().strides()[0];
  const std::byte* line = strip(start + row_start, step_).data;
  const int64_t bytes = std::min(columns * values_.dtype.bytes(), kMostPrefetchedBytes);
  prefetch(line, static_cast<int>(bytes));
}

int64_t TileAccess::locate(const Tile& tile, int line) {
  const int64_t number = tile.first_line + line;
  const int64_t start = plane_start_ + number * stride_ + tile.first_column * step_;
  if (!course_.has_rows()) return start;
  int64_t row = plane_row_ + number * row_step_;
  if (course_.picks) {
    prefetch_pick(row + kPicksAhead, start, tile.columns);
    row = (*course_.picks)[row];
  }
  if (course_.array.is_sparse()) {
    const sparse::Indices stored(course_.array.indices());
    looked_up_ = {
        row, stored.lower_bound(row < looked_up_.row ? 0 : looked_up_.entry, stored_rows_, row)};
    if (looked_up_.entry == stored_rows_ || stored[looked_up_.entry] != row) return kAbsent;
    row = looked_up_.entry;
  }
  return start + row * course_.array.values().strides()[0];
}

std::optional<Strip> TileAccess::as_strip(const Tile& tile) {
  if (tile.lines == 1) return strip(locate(tile, 0), step_);
  if (course_.has_rows()) return std::nullopt;
  if (tile.columns == 1) return strip(locate(tile, 0), stride_);
  if (stride_ == tile.columns * step_) return strip(locate(tile, 0), step_);
  return std::nullopt;
}

Numbers TileAccess::read(const Tile& tile) {
  if (course_.array.storage() == Storage::kCsr) {
    stage_entries(tile);
  } else if (std::optional<Strip> whole = as_strip(tile)) {
    const bool repeats = whole->step == 0;
    if (repeats) whole->step = 1;
    staged_repeats_ = {};
    return {plain_or_converted(*whole, repeats ? 1 : tile.size(), dtype_, staged(0)), repeats};
  } else if (course_.has_rows()) {
    stage_lines(tile);
  } else {
    stage_even_lines(tile);
  }
  return {staged(0)};
}

void TileAccess::stage_even_lines(const Tile& tile) {
  const int64_t start = locate(tile, 0);
  if (stride_ == 0) {
    const std::array<int64_t, 2> wanted{start, int64_t{tile.lines} * kStretch + tile.columns};
    if (std::exchange(staged_repeats_, wanted) != wanted) stage_lines(tile);
  } else if (step_ == 0) {
    auto* ends = reinterpret_cast<int32_t*>(&spare_[int64_t{2} * kStretch]);
    for (int line = 0; line < tile.lines; ++line) {
      ends[line] = (line + 1) * tile.columns;
    }
    kernels_.spread(plain_or_converted(strip(start, stride_), tile.lines, dtype_, spare_.data()),
                    dtype_, ends, tile.lines, staged(0));
  } else if (course_.is_transposed()) {
    for (int column = 0; column < tile.columns; ++column) {
      const Strip down = strip(start + column * step_, stride_);
      scatter(plain_or_converted(down, tile.lines, dtype_, spare_.data()), tile.lines, dtype_,
              staged(column), tile.columns);
    }
  } else {
    stage_lines(tile);
  }
}

void TileAccess::stage_lines(const Tile& tile) {
  if (tile.columns >= kShortestCopiedLine || course_.array.is_sparse()) {
    for (int line = 0; line < tile.lines; ++line) {
      convert(strip(locate(tile, line), step_), tile.columns, dtype_,
              staged(int64_t{line} * tile.columns));
    }
    return;
  }
  int64_t* place = spare_.data();
  for (int line = 0; line < tile.lines; ++line) {
    const int64_t start = locate(tile, line);
    for (int64_t column = 0, step = step_; column < tile.columns; ++column) {
      *place++ = start + column * step;
    }
  }
  convert_at(strip(0, 1), spare_.data(), tile.size(), dtype_, staged(0));
}

void TileAccess::stage_entries(const Tile& tile) {
  const sparse::Compressed pattern(course_.array);
  std::memset(staged(0), 0, tile.size() * dtype_.bytes());
  for (int line = 0; line < tile.lines; ++line) {
    const int64_t row = plane_row_ + (tile.first_line + line) * row_step_;
    int64_t first = pattern.offsets[row];
    int64_t end = pattern.offsets[row + 1];
    if (first == end) continue;
    std::byte* to = staged(int64_t{line} * tile.columns);
    if (step_ == 0) {
      convert({values_.from(first).data, values_.dtype, 0}, tile.columns, dtype_, to);
      continue;
    }
    if (tile.columns < pattern.columns) {
      first = pattern.indices.lower_bound(first, end, tile.first_column);
      end = pattern.indices.lower_bound(first, end, tile.first_column + tile.columns);
    }
    const void* values =
        plain_or_converted(values_.from(first), end - first, dtype_, spare_.data());
    pattern.indices.visit([&](const auto* columns) {
      scatter_at(values, columns + first, end - first, dtype_, to, tile.first_column);
    });
  }
}

void TileAccess::write(const Tile& tile, Combine combine, Numbers x, Numbers y) {
  if (const std::optional<Strip> whole = as_strip(tile)) {
    return combine_into(*whole, combine, x, y, tile.size(), staged(0));
  }
  combine(staged(0), x, y, tile.size());
  for (int line = 0; line < tile.lines; ++line) {
    scatter(staged(int64_t{line} * tile.columns), tile.columns, dtype_,
            strip(locate(tile, line), step_).writable(), step_);
  }
}

}  // namespace oarlock::cpu::elementwise
