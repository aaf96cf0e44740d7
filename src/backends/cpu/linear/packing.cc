#include "backends/cpu/linear/packing.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backends/cpu/backends.h"
#include "base/parallel.h"
#include "core/integers.h"

namespace oarlock::cpu {
namespace {

/// A task reads 256 bytes from each row of a row-major weight, which memory serves at a fair rate.
/// It holds its columns whole, so it takes fewer that are very long.
int64_t panels_rounded_together(int64_t depth) {
  return depth <= (1 << 16) ? 4 : 1;
}

/// Rounds some columns into their panels.
template <class T>
class ColumnRounder {
 public:
  ColumnRounder(const Rows<const T>& w, const MicroKernels& kernels, WeightStorage& packed)
      : w_(w),
        kernels_(kernels),
        packed_(packed),
        column_stride_(skewed_stride(w.count * sizeof(T)) / sizeof(T)),
        word_stride_(skewed_stride(packed.layout.lines * kWordBytes)),
        columns_(w.stride == 1 ? 0 : std::min(w.width, panels_rounded_together(w.count) * kColumns),
                 column_stride_),
        words_(std::min(w.width, kColumns), word_stride_) {}

  void run(int64_t first, int64_t count) {
    Rows<const T> columns(w_.data + first * w_.step, count, w_.count, w_.step);
    if (w_.stride != 1) {
      kernels_.of<T>().gather({columns.data, count, w_.count, w_.step, w_.stride}, columns_.data(),
                              column_stride_);
      columns = {columns_.data(), count, w_.count, column_stride_};
    }
    for (int64_t done = 0; done < count; done += kColumns) {
      const int64_t here = std::min(kColumns, count - done);
      for (int64_t column = 0; column < here; ++column) {
        round_column(columns[done + column], first + done + column, &words_[column * word_stride_]);
      }
      const Patch<float> words{reinterpret_cast<const float*>(words_.data()), packed_.layout.lines,
                               here, 1, word_stride_ / kWordBytes};
      copy_to_panels(words, packed_.panel((first + done) / kColumns), 0, kernels_);
    }
  }

 private:
  static constexpr int64_t kWordBytes = 4;
  static constexpr int64_t kColumns = kLineBytes / kWordBytes;

  void round_column(const T* values, int64_t column, std::byte* to) {
    Form form = packed_.compute == Compute::kInt16 ? Form::kShorts : Form::kInts;
    if (packed_.compute == Compute::kInt8) form = Form::kBytes;
    packed_.scales[column] = kernels_.of<T>().quantize(values, w_.count, form, to, 0);
    if (form != Form::kBytes) return;
    const auto* bytes = reinterpret_cast<const int8_t*>(to);
    // In parts, since sums of 32 bits vectorise far better than those of 64.
    for (int64_t first = 0, kPart = 1 << 20; first < w_.count; first += kPart) {
      packed_.sums[column] +=
          std::accumulate(bytes + first, bytes + std::min(first + kPart, w_.count), int32_t{0});
    }
  }

  const Rows<const T>& w_;
  const MicroKernels& kernels_;
  WeightStorage& packed_;
  int64_t column_stride_;
  int64_t word_stride_;
  Buffer<T> columns_;
  Buffer<std::byte> words_;
};

}  // namespace

template <class T>
void copy_to_panels(const Patch<T>& from, std::byte* to, int64_t panel_stride,
                    const MicroKernels& kernels) {
  constexpr int64_t kColumns = kLineBytes / sizeof(T);
  // Memory is read the way that it lies: a few rows at a time, or else a few columns.
  const int64_t band = from.step == 1 ? 8 : 256;
  const auto copy = [&](int64_t row, int64_t column) {
    const Patch<T> part{from.data + row * from.stride + column * from.step,
                        std::min(band, from.rows - row), std::min(kColumns, from.columns - column),
                        from.stride, from.step};
    // Rows of a few lines end before the CPU has learnt to fetch them ahead.
    for (int64_t later = row + band; from.step == 1 && later < std::min(row + 2 * band, from.rows);
         ++later) {
      __builtin_prefetch(from.data + later * from.stride + column);
    }
    std::byte* lines = to + column / kColumns * panel_stride + row * kLineBytes;
    if (part.columns < kColumns) std::fill_n(lines, part.rows * kLineBytes, std::byte{});
    kernels.of<T>().gather(part, reinterpret_cast<T*>(lines), kColumns);
  };
  const int64_t group = from.step == 1 ? from.columns : kColumns;
  for (int64_t first = 0; first < from.columns; first += group) {
    for (int64_t row = 0; row < from.rows; row += band) {
      for (int64_t column = first; column < first + group; column += kColumns) {
        copy(row, column);
      }
    }
  }
}

template <class T>
WeightStorage pack(const Rows<const T>& w, Compute compute, const MicroKernels& kernels) {
  WeightStorage packed(compute, dtype_of<T>(), {w.count, w.width});
  if (w.count == 0) return packed;
  const int threads = threads_for(static_cast<double>(w.count) * static_cast<double>(w.width));
  int64_t panels = panels_rounded_together(w.count);
  if (compute == Compute::kFloat) panels = std::clamp<int64_t>(packed.panels / threads / 4, 1, 16);
  const int64_t columns = panels * packed.layout.columns;
  parallel_workers(ceil_div(w.width, columns), threads, [&](TaskQueue& queue) {
    std::optional<ColumnRounder<T>> rounder;
    if (compute != Compute::kFloat) rounder.emplace(w, kernels, packed);
    while (queue.take()) {
      const int64_t first = queue.task() * columns;
      const int64_t count = std::min(columns, w.width - first);
      if (rounder) {
        rounder->run(first, count);
      } else {
        copy_to_panels<T>({w.data + first * w.step, w.count, count, w.stride, w.step},
                          packed.panel(queue.task() * panels), packed.layout.panel_bytes(),
                          kernels);
      }
    }
  });
  return packed;
}

template void copy_to_panels(const Patch<float>&, std::byte*, int64_t, const MicroKernels&);
template void copy_to_panels(const Patch<double>&, std::byte*, int64_t, const MicroKernels&);
template WeightStorage pack(const Rows<const float>&, Compute, const MicroKernels&);
template WeightStorage pack(const Rows<const double>&, Compute, const MicroKernels&);

}  // namespace oarlock::cpu

namespace oarlock {

PackedWeight pack_weight(const TensorView& w, Compute compute) {
  constexpr std::string_view kWho = "pack_weight";
  compute = kComputes.parse(kWho, to_string(compute));
  check_weight_shape(kWho, "w", w.shape());
  check_host_rank(kWho, "w", w, 2, 2);
  if (w.dtype() != kFloat32 && w.dtype() != kFloat64) {
    fail<TypeError>(kWho, "w is ", w.dtype(), ", but must be float32 or float64");
  }
  return allocating_for(kWho, [&] {
    const cpu::MicroKernels& kernels = cpu::best_micro_kernels();
    return WeightStorage::share(w.dtype() == kFloat32
                                    ? cpu::pack(Rows<const float>(w), compute, kernels)
                                    : cpu::pack(Rows<const double>(w), compute, kernels));
  });
}

}  // namespace oarlock
