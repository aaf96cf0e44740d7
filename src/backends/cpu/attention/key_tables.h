// Where the kernels read keys and values: in the caller's tensors, or in a better-laid copy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/attention/rows.h"
#include "backends/cpu/attention/schedule.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "ops/attention/problem.h"

OARLOCK_BEGIN_TARGET

/// A copy pays when each key is read many times, and its row is not contiguous or keys come in no
/// order: then a key beside its value, both aligned, is one trip to memory in place of two. The
/// copy is made a few heads at a time, so it stays small, and in the cache.
template <class Storage>
class KeyTables {
 public:
  /// `least_heads` is how many heads the caller needs at a time to keep its threads busy.
  KeyTables(const attention::Inputs<Storage>& in, const Schedule& schedule, int least_heads)
      : in_(in),
        heads_(in.batches * in.kv_heads),
        key_width_(round_up(in.head_size, kLanes<Storage>)),
        width_(key_width_ + round_up(in.value_size, kLanes<Storage>)),
        copies_(worth_copying(schedule)),
        wave_(copies_ ? heads_per_wave(least_heads) : heads_),
        copy_(copies_ ? wave_ * in.keys * width_ : 0) {}

  /// Calls run(heads) for ranges of the heads of keys, during which those heads can be read.
  template <class Run>
  void for_each_wave(const Run& run) {
    for (first_ = 0; first_ < heads_; first_ += wave_) {
      const Interval heads{first_, std::min(first_ + wave_, heads_)};
      if (copies_) copy_heads(heads);
      run(heads);
    }
  }

  [[nodiscard]] Matrix<const Storage> keys(int64_t head) const {
    return copies_ ? Matrix<const Storage>{copy_of(head), width_, 1} : original(in_.k, head);
  }
  [[nodiscard]] Matrix<const Storage> values(int64_t head) const {
    return copies_ ? Matrix<const Storage>{copy_of(head) + key_width_, width_, 1}
                   : original(in_.v, head);
  }

 private:
  static constexpr int64_t kWaveBytes = 4 << 20;
  static constexpr int64_t kKeysPerTask = 256;
  // The work on each key from which a copy pays, for each of the reasons.
  static constexpr double kLeastScatteredReads = 8;
  static constexpr double kLeastStridedWork = 12;

  [[nodiscard]] bool worth_copying(const Schedule& schedule) const {
    const double keys = static_cast<double>(heads_) * static_cast<double>(in_.keys);
    if (keys == 0 || width_ == 0) return false;
    const bool strided = in_.k.column_stride != 1 || in_.v.column_stride != 1;
    return schedule.scattered_pairs() > kLeastScatteredReads * keys ||
           (strided && schedule.work() > kLeastStridedWork * keys);
  }

  [[nodiscard]] int64_t heads_per_wave(int least_heads) const {
    const int64_t fit = kWaveBytes / (in_.keys * width_ * int64_t{sizeof(Storage)});
    return std::min(heads_, round_up(std::max<int64_t>(fit, 1), least_heads));
  }

  [[nodiscard]] Matrix<const Storage> original(const attention::Heads<const Storage>& tensor,
                                               int64_t head) const {
    return {tensor.row(head / in_.kv_heads, head % in_.kv_heads, 0), tensor.row_stride,
            tensor.column_stride};
  }

  [[nodiscard]] Storage* copy_of(int64_t head) const {
    return &copy_[(head - first_) * in_.keys * width_];
  }

  void copy_heads(Interval heads) {
    const int64_t tasks_per_head = ceil_div(in_.keys, kKeysPerTask);
    const double cycles =
        static_cast<double>(heads.size() * in_.keys) * static_cast<double>(width_);
    parallel_for(heads.size() * tasks_per_head, threads_for(cycles), [&](int64_t task) {
      const int64_t head = heads.first + task / tasks_per_head;
      const int64_t first = task % tasks_per_head * kKeysPerTask;
      const auto count = static_cast<int>(std::min(kKeysPerTask, in_.keys - first));
      const auto key_at = [first](int place) { return first + place; };
      Storage* to = copy_of(head) + first * width_;
      gather_rows(original(in_.k, head), key_at, count, in_.head_size, to, width_);
      gather_rows(original(in_.v, head), key_at, count, in_.value_size, to + key_width_, width_);
    });
  }

  const attention::Inputs<Storage>& in_;
  int64_t heads_;
  int64_t key_width_;
  int64_t width_;
  bool copies_;
  int64_t wave_;
  Buffer<Storage> copy_;
  int64_t first_ = 0;
};

OARLOCK_END_TARGET
