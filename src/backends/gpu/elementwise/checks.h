// Checking indices on the device, with the messages of core/sparse/checks.cc.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/lines.h"
#include "backends/gpu/elementwise/scan.h"
#include "backends/gpu/packs.h"

namespace oarlock::gpu::elementwise {

/// Each field starts with all its bits set, and keeps that value if nothing is wrong.
struct Verdict {
  static constexpr AtomicWord kFine = ~AtomicWord{0};

  // The first place of each fault. That after the last offset says that it is not the total.
  AtomicWord negative_offset;
  AtomicWord bad_offset;
  AtomicWord negative_index;
  AtomicWord bad_index;
  /// Changed by the number of indices that do not rise, and do not start a line either.
  AtomicWord falls;
};

/// Returns 1 if a line starts here with an index that does not rise, which is no fault.
template <class Index>
OARLOCK_DEVICE int check_offset(const Lines& lines, int64_t line, Verdict* verdict) {
  const Index* offsets = lines.offsets.as<Index>();
  const Index start = offsets[line];
  const Index before = line == 0 ? 0 : offsets[line - 1];
  const auto place = static_cast<AtomicWord>(line);
  if (start < 0) atomicMin(&verdict->negative_offset, place);
  if (line == 0 ? start != 0 : start < before) atomicMin(&verdict->bad_offset, place);
  if (line == lines.count && start != lines.entries) atomicMin(&verdict->bad_offset, place + 1);
  if (start <= before || start <= 0 || start >= lines.entries) return 0;
  const Index* indices = lines.indices.as<Index>();
  return indices[start] <= indices[start - 1] ? 1 : 0;
}

/// Returns how many of a pack's indices do not rise.
template <class Index>
OARLOCK_DEVICE int check_indices(const Lines& lines, int64_t first, Verdict* verdict) {
  const Index* indices = lines.indices.as<Index>() + first;
  const int count = at_most(Pack<Index>::kCount, lines.entries - first);
  const Pack<Index> pack = load_pack(indices, count);
  Index before = first == 0 ? -1 : indices[-1];
  int falls = 0;
  OARLOCK_UNROLL
  for (int item = 0; item < Pack<Index>::kCount; ++item) {
    const Index index = pack.items[item];
    if (item >= count) continue;
    if (index < 0 || index >= static_cast<Index>(lines.length)) {
      const auto place = static_cast<AtomicWord>(first) + item;
      atomicMin(&verdict->bad_index, place);
      if (index < 0) atomicMin(&verdict->negative_index, place);
    }
    falls += index <= before ? 1 : 0;
    before = index;
  }
  return falls;
}

/// Counting falls twice, among all indices and where lines start, needs no entry's line.
template <class Index>
__global__ void check_lines(Lines lines, Verdict* verdict) {
  int64_t falls = 0;
  OARLOCK_ROLLED
  for (const int64_t pack : items_of_thread(ceil_div(lines.entries, Pack<Index>::kCount))) {
    falls += check_indices<Index>(lines, pack * Pack<Index>::kCount, verdict);
  }
  OARLOCK_ROLLED
  for (const int64_t line : items_of_thread(lines.count + 1)) {
    falls -= check_offset<Index>(lines, line, verdict);
  }
  const auto total = static_cast<AtomicWord>(scan_block(falls).total);
  if (thread_index() == 0 && total != 0) atomicAdd(&verdict->falls, total);
}

inline void queue_check(const Call& call, const Lines& lines, Verdict* verdict) {
  // Every block ends with an atomic on one address, so there are no more than can run at once.
  constexpr int64_t kBlocksPerProcessor = 8;
  Grid grid = threads_for(std::max(lines.count + 1, lines.entries / Pack<int32_t>::kCount));
  grid.blocks = std::min(grid.blocks, kBlocksPerProcessor * call.chip().processors);
  grid.shared_bytes = kScanBytes;
  visit_index_type(lines.is_wide(), [&]<class Index>(Index) {
    call.launch(check_lines<Index>, grid, lines, verdict);
  });
}

/// Turns a verdict into errors.
class Findings {
 public:
  Findings(const Call& call, const OarlockArgument& given, const Lines& lines,
           const Verdict& verdict)
      : call_(call), given_(given), lines_(lines), verdict_(verdict) {}

  /// With the indices that int64 cannot hold, which the CPU finds first.
  void refuse_bad_offsets() const {
    refuse_huge(given_.parts[1], indices_name(), lines_.indices, verdict_.negative_index);
    refuse_huge(given_.parts[0], "offsets", lines_.offsets, verdict_.negative_offset);
    if (verdict_.bad_offset == Verdict::kFine) return;
    const auto place = static_cast<int64_t>(verdict_.bad_offset);
    const int64_t line = std::min(place, lines_.count);
    const auto refuse = [&](const auto&... rule) {
      fail(given_.name, "'s offsets[", line, "] is ", read(lines_.offsets, line), ", but must ",
           rule...);
    };
    if (place == 0) refuse("be 0");
    if (place > line) refuse("be the number of entries, which is ", lines_.entries);
    refuse("not fall below the one before, which is ", read(lines_.offsets, line - 1));
  }

  void refuse_bad_indices() const {
    if (verdict_.bad_index == Verdict::kFine) return;
    const auto place = static_cast<int64_t>(verdict_.bad_index);
    fail(given_.name, "'s ", indices_name(), "[", place, "] is ", read(lines_.indices, place),
         ", but ", given_.name, " has ", lines_.length, " ", indices_name());
  }

 private:
  void refuse_huge(const OarlockTensor& part, const char* name, Indices indices,
                   AtomicWord place) const {
    if (place == Verdict::kFine || AnyView(part).dtype() != dtype_of<uint64_t>()) return;
    fail(given_.name, "'s ", name, "[", place, "] is ",
         call_.download(indices.as<uint64_t>() + place), ", but must be below 2^63");
  }

  [[nodiscard]] const char* indices_name() const {
    return given_.kind == OARLOCK_CSR ? "columns" : "rows";
  }

  [[nodiscard]] int64_t read(Indices indices, int64_t place) const {
    return indices.is_wide ? call_.download(indices.as<int64_t>() + place)
                           : call_.download(indices.as<int32_t>() + place);
  }

  const Call& call_;
  const OarlockArgument& given_;
  const Lines& lines_;
  const Verdict& verdict_;
};

}  // namespace oarlock::gpu::elementwise
