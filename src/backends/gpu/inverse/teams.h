// Giving each matrix of a batch to a thread or to a block, for code that is written for any team.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "backends/gpu/call.h"
#include "backends/gpu/complex.h"
#include "backends/gpu/threads.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::gpu::inversion {

inline constexpr int kMostTeamThreads = 256;
/// Up to this order, a matrix gets one thread, and past it a block.
inline constexpr int kMostForOneThread = 8;
/// Past this order, one block takes far longer than waiting for the stream does.
inline constexpr int kMostForOneBlock = 256;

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

template <class Work>
__global__ __launch_bounds__(kMostTeamThreads) void run_teams(int n, int64_t teams, Work work) {
  const bool is_alone = n <= kMostForOneThread;
  const Team team{is_alone ? 0 : thread_index(), is_alone ? 1 : thread_count()};
  for (const int64_t number : is_alone ? items_of_thread(teams) : items_of_block(teams)) {
    work(team, number);
  }
}

/// Calls work(team, number) for so many teams, of the size for matrices of order n.
template <class Work>
void for_each_team(const Call& call, int n, int64_t teams, const Work& work) {
  const int threads =
      std::clamp(static_cast<int>(std::bit_ceil<unsigned>(n)), kMaxWarp, kMostTeamThreads);
  call.launch(run_teams<Work>, {n <= kMostForOneThread ? ceil_div(teams, threads) : teams, threads},
              n, teams, work);
}

/// Dense matrices of any type, with n rows.
struct Batch {
  template <class T>
  Batch(const T* data, int n, int64_t columns)
      : first{const_cast<T*>(data), columns * (kIsComplex<T> ? 2 : 1), n, kIsComplex<T> ? 2 : 1,
              std::is_same_v<RealOf<T>, double>},
        matrix_bytes(n * columns * int64_t{sizeof(T)}) {}

  OARLOCK_ANYWHERE second_look::Matrix operator[](int64_t index) const {
    second_look::Matrix own = first;
    own.data = static_cast<char*>(first.data) + index * matrix_bytes;
    return own;
  }

  second_look::Matrix first;
  int64_t matrix_bytes;
};

inline bool may_wait_for_flags(const Call& call, const Batch& batch) {
  return batch.first.n > kMostForOneBlock && !call.is_capturing();
}

inline std::vector<uint8_t> flags_on_host(const Call& call, const uint8_t* flags, int64_t count) {
  std::vector<uint8_t> copy(count);
  call.download(copy.data(), flags, count);
  return copy;
}

/// Calls work(team, index, lines, wides) for each matrix whose flag is set, with the scratch that a
/// second look needs. That is several times a matrix, so large ones get it only if a flag is set.
template <class Work>
void for_each_flagged(const Call& call, const Batch& batch, int64_t count, const uint8_t* flags,
                      const Work& work) {
  if (may_wait_for_flags(call, batch) &&
      flags_on_host(call, flags, count) == std::vector<uint8_t>(count)) {
    return;
  }
  constexpr int64_t kLeastBudget = 32 << 20;
  const int n = batch.first.n;
  const int64_t each = second_look::count_wides(n, batch.first.parts);
  const int64_t budget = std::max(kLeastBudget, count * batch.matrix_bytes / 8);
  const int64_t busy =
      int64_t{call.chip().processors} * (n <= kMostForOneThread ? kMostTeamThreads : 8);
  const int64_t teams = std::clamp<int64_t>(budget / (each * int64_t{sizeof(second_look::Wide)}), 1,
                                            std::min(count, busy));
  auto* const lines = call.room<second_look::Line>(teams * n);
  auto* const wides = call.room<second_look::Wide>(teams * each);
  for_each_team(call, n, teams, [=] __device__(const Team& team, int64_t number) {
    for (int64_t index = number; index < count; index += teams) {
      if (flags[index] != 0) work(team, index, lines + number * n, wides + number * each);
    }
  });
}

}  // namespace oarlock::gpu::inversion
