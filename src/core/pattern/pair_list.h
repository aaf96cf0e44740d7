// Pairs given as a list of queries and a list of keys.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/memory.h"
#include "base/message.h"
#include "core/integers.h"
#include "oarlock/pattern.h"

namespace oarlock {

struct PairList {
  int64_t count;
  Buffer<int32_t> queries;
  Buffer<int32_t> keys;
};

/// Throws unless the lists are of one length, and every pair lies within `shape`.
inline PairList read_pairs(std::string_view who, const TensorView& queries, const TensorView& keys,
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

}  // namespace oarlock
