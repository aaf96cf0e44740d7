// Lists of pairs: patterns from them, and their places in a pattern.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/memory.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/key_sorter.h"
#include "core/pattern/places.h"

namespace oarlock {
namespace {

constexpr int64_t kPairsPerPoll = 1 << 12;

/// Reads every row of `offsets`, which must each rise from 0 to at most `entries`.
Buffer<int64_t> read_offsets(const IndexArgument& offsets, int64_t entries,
                             std::string_view entries_name) {
  const int64_t length = offsets.length();
  const int64_t size = element_count(offsets.shape());
  const std::string why =
      concat("must be from 0 to ", entries, ", the number of entries in ", entries_name);
  Buffer<int64_t> values(size);
  for (int64_t row = 0; row * length < size; ++row) {
    int64_t* own = &values[row * length];
    offsets.read(row, 0, length, entries, why, own);
    if (own[0] != 0) offsets.reject(row, 0, concat(own[0]), "offsets start at 0");
    for (int64_t i = 1; i < length; ++i) {
      if (own[i] >= own[i - 1]) continue;
      offsets.reject(row, i, concat(own[i]),
                     concat("the one before it is ", own[i - 1], ", and offsets never fall"));
    }
  }
  return values;
}

struct PairList {
  int64_t count;
  Buffer<int32_t> queries;
  Buffer<int32_t> keys;
};

/// Throws unless the lists are of one length, and every pair lies within `shape`.
PairList read_pairs(std::string_view who, const TensorView& queries, const TensorView& keys,
                    Extent shape) {
  const IndexArgument query_list(who, "queries", queries, 1, 1);
  const IndexArgument key_list(who, "keys", keys, 1, 1);
  const int64_t count = query_list.length();
  if (key_list.length() != count) {
    fail(who, "queries is ", queries.shape(), " and keys is ", keys.shape(),
         ", but they must be of one length");
  }
  PairList pairs = allocating_for(who, [count] {
    return PairList{count, Buffer<int32_t>(count), Buffer<int32_t>(count)};
  });
  query_list.read(0, 0, count, shape.queries - 1,
                  concat("the pattern has ", shape.queries, " queries"), pairs.queries.data());
  key_list.read(0, 0, count, shape.keys - 1, concat("the pattern has ", shape.keys, " keys"),
                pairs.keys.data());
  return pairs;
}

}  // namespace

Pattern Pattern::from_csr(const TensorView& offsets, const TensorView& columns, Extent shape) {
  constexpr std::string_view kWho = "Pattern.from_csr";
  const IndexArgument offset_list(kWho, "offsets", offsets, 1, kMaxPatternRank - 1);
  const IndexArgument column_list(kWho, "columns", columns, 1, kMaxPatternRank - 1);
  check_pattern_shape(kWho, {shape.queries, shape.keys});
  if (offset_list.length() != shape.queries + 1) {
    fail(kWho, "offsets is ", offsets.shape(), ", but ", shape.queries, " queries need ",
         shape.queries + 1, " offsets");
  }
  const Dims offset_heads = leading_dims(offsets.shape(), 1);
  const Dims column_heads = leading_dims(columns.shape(), 1);
  const std::optional<Dims> heads = broadcast_shapes(offset_heads, column_heads);
  if (!heads) {
    fail(kWho, "offsets is ", offsets.shape(), " and columns is ", columns.shape(),
         ", but their leading dimensions must broadcast");
  }

  const Buffer<int64_t> starts = allocating_for(
      kWho, [&] { return read_offsets(offset_list, column_list.length(), "columns"); });
  const BroadcastIndex offset_head(offset_heads, *heads);
  const BroadcastIndex column_head(column_heads, *heads);
  const std::string why = concat("the pattern has ", shape.keys, " keys");
  auto make_row = [&, keys = std::vector<int32_t>(), sorter = KeySorter()](
                      int64_t head, int64_t query, RunWriter& row) mutable {
    const int64_t* start = &starts[offset_head(head) * (shape.queries + 1) + query];
    keys.resize(start[1] - start[0]);
    column_list.read(column_head(head), start[0], std::ssize(keys), shape.keys - 1, why,
                     keys.data());
    row.add_keys(sorter.sort_unique(keys));
  };
  return build_pattern(kWho, *heads + Dims{shape.queries, shape.keys},
                       {.entries = static_cast<double>(columns.size())}, make_row);
}

Pattern Pattern::from_edges(const TensorView& queries, const TensorView& keys, Extent shape) {
  constexpr std::string_view kWho = "Pattern.from_edges";
  check_pattern_shape(kWho, {shape.queries, shape.keys});
  const PairList edges = read_pairs(kWho, queries, keys, shape);

  // A counting sort by query. Filling each row from its end leaves `starts` at the rows' starts.
  const Buffer<int64_t> starts(shape.queries + 1);
  std::fill_n(starts.data(), shape.queries + 1, 0);
  for (int64_t edge = 0; edge < edges.count; ++edge) {
    ++starts[edges.queries[edge]];
  }
  std::partial_sum(starts.data(), starts.data() + shape.queries + 1, starts.data());
  const Buffer<int32_t> grouped(edges.count);
  for (int64_t edge = edges.count - 1; edge >= 0; --edge) {
    grouped[--starts[edges.queries[edge]]] = edges.keys[edge];
  }

  auto make_row = [&, sorter = KeySorter()](int64_t, int64_t query, RunWriter& row) mutable {
    row.add_keys(
        sorter.sort_unique({grouped.data() + starts[query], grouped.data() + starts[query + 1]}));
  };
  return build_pattern(kWho, {shape.queries, shape.keys},
                       {.entries = static_cast<double>(edges.count)}, make_row);
}

Pattern Pattern::from_runs(const TensorView& run_offsets, const TensorView& runs,
                           const Dims& shape) {
  constexpr std::string_view kWho = "Pattern.from_runs";
  const IndexArgument offset_list(kWho, "run_offsets", run_offsets, 1, 1);
  const IndexArgument run_list(kWho, "runs", runs, 2, 2);
  check_pattern_shape(kWho, shape);
  const int64_t rows = element_count(leading_dims(shape, 1));
  if (offset_list.length() != rows + 1 || run_list.length() != 3) {
    fail(kWho, "run_offsets is ", run_offsets.shape(), " and runs is ", runs.shape(),
         ", but the shape ", shape, " needs [", rows + 1, "] and [n, 3]");
  }

  const Buffer<int64_t> starts = read_offsets(offset_list, runs.shape()[0], "runs");
  const int64_t queries = shape[shape.size() - 2];
  const int64_t keys = shape[shape.size() - 1];
  const std::string why = concat("the pattern has ", keys, " keys");
  const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
    const int64_t* start = &starts[head * queries + query];
    int64_t last = -1;
    for (int64_t index = start[0]; index < start[1]; ++index) {
      std::array<int32_t, 3> fields{};
      run_list.read(index, 0, 3, keys, why, fields.data());
      const auto [first, count, step] = fields;
      const bool follows = first > last && count > 0 && step > 0;
      last = first + int64_t{count - 1} * step;
      if (!follows || last >= keys) {
        fail(kWho, "runs[", index, "] is ", Dims{first, count, step},
             ", but a row's keys must rise and stay below ", keys);
      }
      row.add_run({first, count, step});
    }
  };
  return build_pattern(kWho, shape, {.entries = static_cast<double>(runs.size())}, make_row);
}

Tensor Pattern::index(const TensorView& queries, const TensorView& keys) const {
  constexpr std::string_view kWho = "Pattern.index";
  const PairList pairs = read_pairs(kWho, queries, keys, {num_queries(), num_keys()});
  const Dims heads = leading_dims(shape(), 2);
  Tensor places = allocating_for(kWho, [&] { return Tensor(kInt64, heads + Dims{pairs.count}); });
  auto* place = places.data<int64_t>();
  const std::vector<int64_t>& pairs_before = pairs_before_runs(*storage_);
  for (int64_t head = 0; head < num_heads(); ++head) {
    for (int64_t pair = 0; pair < pairs.count; ++pair, ++place) {
      if ((pair + 1) % kPairsPerPoll == 0) stop_if_interrupted();
      const int32_t key = pairs.keys[pair];
      *place = -1;
      RowPlaces(*storage_, pairs_before, head, pairs.queries[pair])
          .find({key, 1, 1}, [place](int32_t, int64_t found, int32_t) { *place = found; });
      if (*place < 0) {
        fail(kWho, "queries[", pair, "] and keys[", pair, "] are ", pairs.queries[pair], " and ",
             key, ", but ",
             heads.size() == 0 ? "the pattern" : element_name("pattern", head, heads),
             " lacks that pair");
      }
    }
  }
  return places;
}

}  // namespace oarlock
