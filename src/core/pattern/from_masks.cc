// Patterns from a flag for each pair, or for each block of pairs.
#include <algorithm>
#include <vector>

#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/rules.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

constexpr std::string_view kBlocks = "Pattern.blocks";

Extent last_two(const Dims& shape) {
  return {shape[shape.size() - 2], shape[shape.size() - 1]};
}

void check_mask(std::string_view who, std::string_view name, const TensorView& mask) {
  check_mask_type(who, name, mask);
  check_host_rank(who, name, mask, 2, kMaxPatternRank);
}

Pattern read_mask(std::string_view who, const TensorView& mask) {
  const Dims rows = leading_dims(mask.shape(), 1);
  const Extent shape = last_two(mask.shape());
  const int64_t stride = mask.strides()[mask.rank() - 1];
  auto make_row = [&, keys = std::vector<int32_t>()](int64_t head, int64_t query,
                                                     RunWriter& row) mutable {
    const int64_t start = offset_of(head * shape.queries + query, rows, mask.strides());
    keys.resize(shape.keys);
    size_t count = 0;
    visit_integers(mask, [&, length = shape.keys, out = keys.data()](const auto* flags) {
      for (int32_t key = 0; key < length; ++key) {
        out[count] = key;
        count += flags[start + key * stride] != 0 ? 1 : 0;
      }
    });
    row.add_keys(std::span(keys).first(count));
  };
  return build_pattern(who, mask.shape(), {.entries = static_cast<double>(mask.size())}, make_row);
}

void check_blocks(const TensorView& block_mask, Extent block_size) {
  check_mask(kBlocks, "block_mask", block_mask);
  check_pattern_shape(kBlocks, block_mask.shape());
  for (const int64_t size : {block_size.queries, block_size.keys}) {
    if (size < 1 || size > kMaxLength) {
      fail(kBlocks, "block_size is ", size, ", but must be from 1 to ", kMaxLength);
    }
  }
}

}  // namespace

Pattern Pattern::from_mask(const TensorView& mask) {
  constexpr std::string_view kWho = "Pattern.from_mask";
  check_mask(kWho, "mask", mask);
  return read_mask(kWho, mask);
}

Pattern Pattern::blocks(const TensorView& block_mask, Extent block_size) {
  check_blocks(block_mask, block_size);
  const Extent grid = last_two(block_mask.shape());
  return blocks(block_mask, block_size,
                {grid.queries * block_size.queries, grid.keys * block_size.keys});
}

Pattern Pattern::blocks(const TensorView& block_mask, Extent block_size, Extent shape) {
  check_blocks(block_mask, block_size);
  const Dims size{shape.queries, shape.keys};
  check_pattern_shape(kBlocks, size);
  const Extent grid = last_two(block_mask.shape());
  const Dims needed{ceil_div(shape.queries, block_size.queries),
                    ceil_div(shape.keys, block_size.keys)};
  if (needed != Dims{grid.queries, grid.keys}) {
    fail(kBlocks, "block_mask is ", block_mask.shape(), ", but the shape ", size, " has ", needed,
         " blocks of ", Dims{block_size.queries, block_size.keys});
  }

  const Pattern coarse = read_mask(kBlocks, block_mask);
  const auto make_row = [&](int64_t head, int64_t block, RunWriter& row) {
    for (KeyRun run : coarse.row(head, block)) {
      while (run.count > 0) {
        const KeyRun touching = take_front(run, run.step == 1 ? run.count : 1);
        row.add_range(touching.start * block_size.keys,
                      std::min((touching.last() + 1) * block_size.keys, shape.keys));
      }
    }
  };
  // A block's queries all have the same keys, so the table has one row for them.
  const auto runs = static_cast<double>(coarse.runs().shape()[0]);
  const RunTable table = allocating_for(kBlocks, [&] {
    return build_table(coarse.num_heads(), grid.queries, {.entries = runs, .runs = runs}, make_row);
  });
  return define_pattern(kBlocks, leading_dims(block_mask.shape(), 2) + size, [&](int64_t head) {
    return listed_rows(table, head * grid.queries, shape.queries, block_size.queries);
  });
}

}  // namespace oarlock
