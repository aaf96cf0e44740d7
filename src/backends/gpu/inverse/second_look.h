// Looking again at the matrices that the first pass doubted. One kernel serves every type.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/gpu/inverse/problem.h"
#include "backends/gpu/inverse/teams.h"

namespace oarlock::gpu::inversion {

/// A Problem, whatever its type.
struct Review {
  template <class T>
  explicit Review(const Problem<T>& problem)
      : a(problem.a, problem.n, problem.n),
        y(problem.y, problem.n, problem.n),
        count(problem.count),
        doubts(problem.doubts),
        info(problem.info),
        rcond(problem.rcond),
        first_singular(problem.first_singular) {}

  OARLOCK_DEVICE void record(int64_t index, second_look::Verdict verdict) const {
    if (info != nullptr) {
      info[index] = verdict.info;
      if (a.first.is_double) {
        static_cast<double*>(rcond)[index] = verdict.rcond;
      } else {
        static_cast<float*>(rcond)[index] = static_cast<float>(verdict.rcond);
      }
    } else if (verdict.info != 0) {
      atomicMin(first_singular, static_cast<AtomicWord>(index) << kStepBits | verdict.info);
    }
  }

  Batch a;
  Batch y;
  int64_t count;
  const uint8_t* doubts;
  int32_t* info;
  void* rcond;
  AtomicWord* first_singular;
};

inline void look_again_on_device(const Call& call, const Review& review) {
  const auto work = [=] __device__(const Team& team, int64_t index, second_look::Line* lines,
                                   second_look::Wide* wides) {
    const second_look::Verdict verdict =
        second_look::look_again(team, review.a[index], review.y[index], lines, wides);
    if (team.rank == 0) review.record(index, verdict);
  };
  for_each_flagged(call, review.a, review.count, review.doubts, work);
}

inline void look_again_on_host(const Call& call, const Review& review) {
  const std::vector<uint8_t> doubts = flags_on_host(call, review.doubts, review.count);
  for (int64_t index = 0; index < review.count; ++index) {
    if (doubts[index] == 0) continue;
    std::vector<uint8_t> a(review.a.matrix_bytes);
    std::vector<uint8_t> y(review.a.matrix_bytes);
    call.download(a.data(), review.a[index].data, review.a.matrix_bytes);
    const auto verdict = call.invert_on_host(call.dtype(), review.a.first.n, a.data(), y.data());
    call.upload(review.y[index].data, y.data(), review.a.matrix_bytes);
    call.for_each(1, [=] __device__(int64_t) {
      review.record(index, {verdict.info, verdict.rcond});
    });
  }
}

inline void look_again_at_doubts(const Call& call, const Review& review) {
  if (may_wait_for_flags(call, review.a)) return look_again_on_host(call, review);
  look_again_on_device(call, review);
}

}  // namespace oarlock::gpu::inversion
