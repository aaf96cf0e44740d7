// Looking again at the matrices that the first pass doubted. One kernel serves every type.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/problem.h"

namespace oarlock::gpu::inversion {

inline constexpr int kMostTeamThreads = 256;
/// Up to this order, a matrix gets one thread, and past it a block.
inline constexpr int kMostForOneThread = 8;
/// Past this order, one block takes far longer than waiting for the stream and using the CPU.
inline constexpr int kMostForOneBlock = 256;

/// A Problem, whatever its type.
struct Review {
  template <class T>
  explicit Review(const Problem<T>& problem)
      : a{const_cast<T*>(problem.a), int64_t{problem.n} * (kIsComplex<T> ? 2 : 1), problem.n,
          kIsComplex<T> ? 2 : 1, std::is_same_v<RealOf<T>, double>},
        y(problem.y),
        matrix_bytes(int64_t{problem.n} * problem.n * int64_t{sizeof(T)}),
        count(problem.count),
        doubts(problem.doubts),
        info(problem.info),
        rcond(problem.rcond),
        first_singular(problem.first_singular) {}

  [[nodiscard]] OARLOCK_ANYWHERE second_look::Matrix matrix(void* batch, int64_t index) const {
    second_look::Matrix own = a;
    own.data = static_cast<char*>(batch) + index * matrix_bytes;
    return own;
  }

  OARLOCK_DEVICE void record(int64_t index, second_look::Verdict verdict) const {
    if (info != nullptr) {
      info[index] = verdict.info;
      if (a.is_double) {
        static_cast<double*>(rcond)[index] = verdict.rcond;
      } else {
        static_cast<float*>(rcond)[index] = static_cast<float>(verdict.rcond);
      }
    } else if (verdict.info != 0) {
      atomicMin(first_singular, static_cast<AtomicWord>(index) << kStepBits | verdict.info);
    }
  }

  /// The first matrix.
  second_look::Matrix a;
  void* y;
  int64_t matrix_bytes;
  int64_t count;
  const uint8_t* doubts;
  int32_t* info;
  void* rcond;
  AtomicWord* first_singular;
};

/// A block, or else one thread.
struct Team {
  template <class Visit>
  OARLOCK_DEVICE void share(int count, const Visit& visit) const {
    if (size > 1) __syncthreads();
    visit(second_look::Share{rank, count, size});
    if (size > 1) __syncthreads();
  }

  int rank;
  int size;
};

/// Each team has scratch for one matrix.
struct TeamScratch {
  int64_t teams;
  int64_t wides_each;
  second_look::Line* lines;
  second_look::Wide* wides;
};

static __global__ __launch_bounds__(kMostTeamThreads) void look_again(Review review,
                                                                      TeamScratch scratch) {
  const int n = review.a.n;
  const bool is_alone = n <= kMostForOneThread;
  const Team team{is_alone ? 0 : thread_index(), is_alone ? 1 : thread_count()};
  const auto numbers = is_alone ? items_of_thread(scratch.teams) : items_of_block(scratch.teams);
  for (const int64_t number : numbers) {
    for (int64_t index = number; index < review.count; index += scratch.teams) {
      if (review.doubts[index] == 0) continue;
      const second_look::Verdict verdict = second_look::look_again(
          team, review.matrix(review.a.data, index), review.matrix(review.y, index),
          scratch.lines + number * n, scratch.wides + number * scratch.wides_each);
      if (team.rank == 0) review.record(index, verdict);
    }
  }
}

inline void look_again_on_device(const Call& call, const Review& review) {
  constexpr int64_t kLeastBudget = 32 << 20;
  const int n = review.a.n;
  const bool is_alone = n <= kMostForOneThread;
  const int64_t wides = second_look::count_wides(n, review.a.parts);
  const int64_t budget = std::max(kLeastBudget, review.count * review.matrix_bytes / 8);
  const int64_t busy = int64_t{call.chip().processors} * (is_alone ? kMostTeamThreads : 8);
  const int64_t teams = std::clamp<int64_t>(budget / (wides * int64_t{sizeof(second_look::Wide)}),
                                            1, std::min(review.count, busy));
  const int threads =
      std::clamp(static_cast<int>(std::bit_ceil<unsigned>(n)), kMaxWarp, kMostTeamThreads);
  call.launch(look_again, {is_alone ? ceil_div(teams, threads) : teams, threads}, review,
              {teams, wides, call.room<second_look::Line>(teams * n),
               call.room<second_look::Wide>(teams * wides)});
}

inline void look_again_on_host(const Call& call, const Review& review) {
  std::vector<uint8_t> doubts(review.count);
  call.download(doubts.data(), review.doubts, review.count);
  for (int64_t index = 0; index < review.count; ++index) {
    if (doubts[index] == 0) continue;
    std::vector<uint8_t> a(review.matrix_bytes);
    std::vector<uint8_t> y(review.matrix_bytes);
    call.download(a.data(), review.matrix(review.a.data, index).data, review.matrix_bytes);
    const auto verdict = call.invert_on_host(call.dtype(), review.a.n, a.data(), y.data());
    call.upload(review.matrix(review.y, index).data, y.data(), review.matrix_bytes);
    call.for_each(1, [=] __device__(int64_t) {
      review.record(index, {verdict.info, verdict.rcond});
    });
  }
}

inline void look_again_at_doubts(const Call& call, const Review& review) {
  if (review.a.n > kMostForOneBlock && !call.is_capturing()) {
    return look_again_on_host(call, review);
  }
  look_again_on_device(call, review);
}

}  // namespace oarlock::gpu::inversion
