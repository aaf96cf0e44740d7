// Cutting a batch of small matrices into the dense, whole groups that the lane kernels take.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/inverse/driver.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace oarlock::cpu {

/// A batch whose operands have n rows or columns, and at most `columns` the other way.
struct LaneShape {
  int64_t count;
  int64_t n;
  int64_t columns = n;
};

/// One thread's share of a batch. It goes through scratch only where the caller's memory will not
/// do.
template <class T>
class LaneWorker {
 public:
  using Real = RealOf<T>;

  /// How many matrices make a task.
  static int64_t task_size(LaneShape shape, int lanes) {
    constexpr int64_t kTaskBytes = 16 << 10;
    const int64_t group_bytes = shape.n * shape.columns * lanes * static_cast<int64_t>(sizeof(T));
    return std::min(ceil_div(kTaskBytes, group_bytes), ceil_div(shape.count, lanes)) * lanes;
  }

  LaneWorker(LaneShape shape, int lanes)
      : shape_(shape),
        lanes_(lanes),
        size_(task_size(shape, lanes)),
        entries_(shape.n * shape.columns),
        kernel_reals_((3 * (entries_ + shape.n) * kPartsOf<T> + shape.n) * lanes),
        memory_(kernel_reals_ + size_ * (1 + kStages * entries_ * kPartsOf<T>)) {}

  /// Starts on a task, and gives a job that lacks only its operands.
  LaneJob<Real> begin(int64_t task) {
    first_ = task * size_;
    count_ = std::min(size_, shape_.count - first_);
    return {.n = static_cast<int>(shape_.n),
            .groups = ceil_div(count_, lanes_),
            .scratch = memory_.data(),
            .rconds = memory_.data() + kernel_reals_};
  }

  /// The task's matrices from input number 0 or 1.
  const Real* read(const inversion::Matrices<const T>& input, int number) const {
    if (is_direct(input)) return reinterpret_cast<const Real*>(input[first_]);
    T* const to = stage(number);
    const int64_t entries = input.entries();
    input.read(first_, count_, to);
    // Spare lanes get the identity, which is quick to compute with and raises no doubt.
    std::fill(to + count_ * entries, to + round_up(count_, lanes_) * entries, T{});
    for (int64_t lane = count_; lane % lanes_ != 0; ++lane) {
      for (int64_t place = 0; place < entries; place += input.columns + 1) {
        to[lane * entries + place] = 1;
      }
    }
    return reinterpret_cast<const Real*>(to);
  }

  /// Where a kernel writes what `finish` then delivers.
  [[nodiscard]] Real* room_for(const inversion::Matrices<T>& output) const {
    return is_direct(output) ? reinterpret_cast<Real*>(output[first_]) : spare();
  }
  void finish(const inversion::Matrices<T>& output) const {
    if (!is_direct(output)) output.write(first_, count_, stage(kOutput));
  }

  /// Room for the task's matrices, until the next is written.
  [[nodiscard]] Real* spare() const { return reinterpret_cast<Real*>(stage(kOutput)); }

  [[nodiscard]] int64_t first() const { return first_; }
  [[nodiscard]] int64_t count() const { return count_; }

 private:
  static constexpr int kOutput = 2;
  static constexpr int kStages = 3;

  template <class Any>
  [[nodiscard]] bool is_direct(const inversion::Matrices<Any>& matrices) const {
    return matrices.is_dense() && count_ % lanes_ == 0;
  }
  [[nodiscard]] T* stage(int number) const {
    return reinterpret_cast<T*>(memory_.data() + kernel_reals_ + size_) + number * size_ * entries_;
  }

  LaneShape shape_;
  int64_t lanes_;
  int64_t size_;
  int64_t entries_;
  int64_t kernel_reals_;
  Buffer<Real> memory_;
  int64_t first_ = 0;
  int64_t count_ = 0;
};

/// Calls run(worker, job) for each task.
template <class T, class Run>
void for_each_lane_task(LaneShape shape, const KernelsFor<T>& kernels, const Run& run) {
  // Long runs of memory keep the processor's own prefetching going.
  constexpr int64_t kTasksInARow = 32;
  const int64_t tasks = ceil_div(shape.count, LaneWorker<T>::task_size(shape, kernels.lanes));
  const double squares =
      static_cast<double>(shape.count * shape.columns) / static_cast<double>(shape.n);
  const auto work = [&](TaskQueue& queue) {
    LaneWorker<T> worker(shape, kernels.lanes);
    while (queue.take(kTasksInARow)) {
      run(worker, worker.begin(queue.task()));
    }
  };
  parallel_workers(tasks, threads_for(squares * product_cycles<T>(shape.n, kernels)),
                   std::cref(work));
}

}  // namespace oarlock::cpu
