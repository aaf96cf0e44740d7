#include "backends/cpu/gather/key_tiles.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/parallel.h"

namespace oarlock::cpu::gather {
namespace {

/// A cell costs about this many times less than a pair that is taken alone.
constexpr int64_t kCellsPerPair = 3;
/// Shorter spans cost more to copy than they save.
constexpr int64_t kShortestSpans = 4;

/// How many of the keys, which rise, follow the first without a gap.
int64_t count_neighbours(const int64_t* keys, int64_t count) {
  const auto follows = [keys](const int64_t& key) { return key - *keys == &key - keys; };
  if (follows(keys[count - 1])) return count;
  int64_t reach = 2;
  while (reach < count && follows(keys[reach - 1])) {
    reach *= 2;
  }
  return std::partition_point(keys + reach / 2, keys + std::min(reach, count), follows) - keys;
}

bool are_finite(const Rows& rows, int64_t count, DType dtype) {
  const auto as = [&]<class T>(T) {
    int faults = 0;
    for (int64_t row = 0; row < count; ++row) {
      const T* own = rows.at<T>(row);
      for (int64_t column = 0; column < rows.width; ++column) {
        faults |= own[column] * 0 == 0 ? 0 : 1;
      }
    }
    return faults == 0;
  };
  return dtype == kFloat32 ? as(float{}) : as(double{});
}

}  // namespace

Tensor keys_in_strips(const Passes& passes, const Elements& k) {
  const Dims& shape = k.shape();
  const Dims& strides = k.strides();
  const int64_t item = k.dtype().bytes();
  const int64_t strips = ceil_div(shape[2], kKeysPerStrip);
  const int64_t bytes = shape[3] * kKeysPerStrip * item;
  Tensor turned(k.dtype(), {shape[0], shape[1], strips * shape[3], kKeysPerStrip});
  const int threads = threads_for(static_cast<double>(k.size()));
  parallel_for(shape[0] * shape[1] * strips, threads, [&](int64_t strip) {
    const int64_t head = strip / strips;
    const int64_t first = strip % strips * kKeysPerStrip;
    const int64_t count = std::min(kKeysPerStrip, shape[2] - first);
    const int64_t steps =
        head / shape[1] * strides[0] + head % shape[1] * strides[1] + first * strides[2];
    std::byte* to = turned.bytes() + strip * bytes;
    if (count < kKeysPerStrip) std::fill_n(to, bytes, std::byte{});
    passes.all.transpose(k.bytes() + steps * item, strides[2], count, shape[3],
                         static_cast<int>(item), to, kKeysPerStrip);
  });
  return turned;
}

bool KeyTile::cover(const Stretch& stretch, int64_t keys) {
  places_.resize(ceil_div(keys, kKeysPerStrip), -1);
  for (const int64_t strip : strips_) {
    places_[strip] = -1;
  }
  strips_.clear();
  spans_.clear();
  rows_ = stretch.rows;
  keys_ = keys;
  for (int64_t row = 0, pair = 0; row < rows_; ++row) {
    for (const int64_t end = stretch.starts[row + 1]; pair < end; pair += spans_.back().count) {
      const int64_t key = stretch.others[pair];
      spans_.push_back({row, pair, key, count_neighbours(stretch.others + pair, end - pair)});
      const int64_t last = (key + spans_.back().count - 1) / kKeysPerStrip;
      for (int64_t strip = key / kKeysPerStrip; strip <= last; ++strip) {
        if (std::exchange(places_[strip], 0) < 0) strips_.push_back(strip);
      }
    }
  }
  const int64_t width = std::ssize(strips_) * kKeysPerStrip;
  if (rows_ * width >= kCellsPerPair * stretch.entries ||
      std::ssize(spans_) * kShortestSpans > stretch.entries) {
    return false;
  }
  std::ranges::sort(strips_);
  for (int32_t place = 0; place < std::ssize(strips_); ++place) {
    places_[strips_[place]] = place;
  }
  const int64_t stride = skewed_stride(width * passes_.dtype.bytes());
  cells_ = {for_cells_.room(rows_, stride), stride, 0, 1, width};
  return true;
}

std::byte* KeyTile::place_of(const Span& span) const {
  const int64_t column =
      places_[span.key / kKeysPerStrip] * kKeysPerStrip + span.key % kKeysPerStrip;
  return cells_.at(span.row) + column * passes_.dtype.bytes();
}

void KeyTile::dots(const Rows& q, const Rows& strips, void* scores) {
  const int64_t item = passes_.dtype.bytes();
  Rows to{cells_.data, cells_.stride, 0, 1, kKeysPerStrip};
  for (const int64_t strip : strips_) {
    passes_.kernels.multiply({q.data, rows_, q.width, q.stride / item, 1},
                             strips.from(strip * q.width), to, Write::kSet);
    to.data += kKeysPerStrip * item;
  }
  for (const Span& span : spans_) {
    std::memcpy(static_cast<std::byte*>(scores) + span.pair * item, place_of(span),
                span.count * item);
  }
}

bool KeyTile::derive(const void* dscores, const Rows& q, const Rows& k, const Rows& dq,
                     const Rows& dk) {
  const int64_t item = passes_.dtype.bytes();
  const int64_t step = cells_.stride / item;
  std::fill_n(cells_.data, rows_ * cells_.stride, std::byte{});
  for (const Span& span : spans_) {
    std::memcpy(place_of(span), static_cast<const std::byte*>(dscores) + span.pair * item,
                span.count * item);
  }
  const auto for_each_strip = [&](const auto& visit) {
    for (const std::byte* cells = cells_.data; const int64_t strip : strips_) {
      const int64_t first = strip * kKeysPerStrip;
      visit(cells, first, std::min(kKeysPerStrip, keys_ - first));
      cells += kKeysPerStrip * item;
    }
  };
  for_each_strip([&](const std::byte* cells, int64_t first, int64_t count) {
    passes_.kernels.multiply({cells, rows_, count, step, 1}, k.from(first), dq,
                             cells == cells_.data ? Write::kSet : Write::kAdd);
  });
  if (!are_finite(dq, rows_, passes_.dtype) || !are_finite(q, rows_, passes_.dtype)) return false;
  for_each_strip([&](const std::byte* cells, int64_t first, int64_t count) {
    passes_.kernels.multiply({cells, count, rows_, 1, step}, q, dk.from(first), Write::kAdd);
  });
  return true;
}

}  // namespace oarlock::cpu::gather
