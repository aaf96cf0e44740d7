// Plans for selected_attention. A panel takes the union of its rows' choices, with a mask for each.
// Its rows are a few queries with all the heads that share their keys, or else neighbouring keys.
#include "backends/gpu/any_type.h"
#include "backends/gpu/attention/grouping.h"
#include "backends/gpu/elementwise/radix_sort.h"

namespace oarlock::gpu::attention {
namespace {

/// One of a query's indices.
struct Choice {
  [[nodiscard]] OARLOCK_DEVICE bool counts() const { return !keys.is_empty(); }

  int32_t block;
  /// Those of the block that are in the query's range.
  Range keys;
  /// Whether the block has others.
  bool is_partial;
  bool is_bad;
};

struct Choices {
  /// `head` counts through the PlanHeads.
  [[nodiscard]] OARLOCK_DEVICE const void* list_of(int64_t head, int64_t query) const {
    const int64_t place =
        head / heads.heads * strides[0] + head % heads.heads * strides[1] + query * strides[2];
    return static_cast<const char*>(data) + place * (dtype.bits / 8);
  }

  [[nodiscard]] OARLOCK_DEVICE Range range_of(int64_t head, int64_t query) const {
    return ranges.data == nullptr ? Range{0, keys} : ranges.of(head / heads.heads, query);
  }

  [[nodiscard]] OARLOCK_DEVICE Choice at(const void* list, int64_t entry, Range range) const {
    const auto index = load_integer_as<int64_t>(list, dtype, entry * strides[3]);
    if (index < 0 || index >= blocks) return {0, {0, 0}, false, index >= 0};
    const auto first = static_cast<int32_t>(index * block_size);
    const Range block{first, first + smaller(block_size, keys - first)};
    return {static_cast<int32_t>(index), block.within(range), !range.covers(block), false};
  }

  const void* data;
  DType dtype;
  int64_t strides[4];
  PlanHeads heads;
  Ranges ranges;
  int64_t queries;
  int64_t entries;
  int32_t keys;
  int32_t block_size;
  int32_t blocks;
};

Choices choices_of(const Call& call, Ranges ranges, PlanHeads heads) {
  const AnyView indices = call.input("indices");
  const int64_t keys = call.input("k").shape(2);
  const int64_t block_size =
      smaller(call.attribute<int64_t>("block_size"), larger<int64_t>(keys, 1));
  return {.data = indices.handle(),
          .dtype = indices.dtype(),
          .strides = {indices.stride(0), indices.stride(1), indices.stride(2), indices.stride(3)},
          .heads = heads,
          .ranges = ranges,
          .queries = indices.shape(2),
          .entries = indices.shape(3),
          .keys = static_cast<int32_t>(keys),
          .block_size = static_cast<int32_t>(block_size),
          .blocks = static_cast<int32_t>(ceil_div(keys, block_size))};
}

/// Neighbours choose alike, so panels may take half the pairs per column that the shapes make sure.
bool suits_panels(int32_t panel_height, double sure_pairs_per_column) {
  return 2 * sure_pairs_per_column >= static_cast<double>(least_pairs_per_column(panel_height));
}

/// What the planning kernels write, beside the tasks.
struct Listing {
  /// Says that these rows of a panel have the entry at that place.
  OARLOCK_DEVICE void mark(int64_t place, int first_row, int rows) const {
    for (int word = 0; word < mask_words; ++word) {
      const Range own =
          Range{first_row, first_row + rows}.within({word * kMaskRows, (word + 1) * kMaskRows});
      if (own.is_empty()) continue;
      const AtomicWord bits = ~AtomicWord{0} >> (kMaskRows - (own.end - own.first));
      atomicOr(masks + place * mask_words + word, bits << own.first % kMaskRows);
    }
  }

  /// By a whole warp.
  OARLOCK_DEVICE void write_tasks(int64_t head, int64_t owner, SharedList list) const {
    writer.write(head, owner, [&](Task& task, int piece, int64_t /*place*/) {
      const Range own = writer.grouping.piece_of(list.columns, piece);
      task.first_listed = list.first + own.first / entry_columns;
      task.skipped = own.first % entry_columns;
      task.columns = task.listed = own.end - own.first;
      if (list.in_range < own.end) task.in_range = larger(list.in_range - own.first, 0);
    });
  }

  [[nodiscard]] PlanView plan() const {
    PlanView own = writer.plan();
    own.panel_columns.data = own.row_columns.data = entries;
    if (mask_words > 0) own.masks.data = reinterpret_cast<const uint64_t*>(masks);
    own.entry_columns = entry_columns;
    return own;
  }

  TaskWriter writer;
  SharedList* lists;
  int32_t* entries;
  AtomicWord* masks;
  /// 0 where all of a group's rows have all its columns.
  int32_t mask_words;
  int32_t entry_columns;
};

// Where rows are queries, a block of threads finds a group's union in a bitmap. That puts it in
// order and drops repeats, with no sort.

constexpr int kMostUnionThreads = 1024;
constexpr int kWordBits = 32;
constexpr int kMostBitmapWords = 4096;
/// For scan_block and reduce_block, before the bitmap.
constexpr int kReservedWords = kMostUnionThreads / 32 * 4;

/// What a group's choices come to.
struct Survey {
  /// The first block that lies past the bitmap.
  int32_t next_block = INT32_MAX;
  int32_t first_partial = INT32_MAX;
  int32_t last_block = 0;
  int32_t end_key = 0;
};

class UnionFinder {
 public:
  OARLOCK_DEVICE UnionFinder(const Choices& choices, const Listing& out, int64_t head,
                             int64_t first_query, int words)
      : choices_(choices),
        out_(out),
        head_(head),
        first_query_(first_query),
        queries_(at_most(out.writer.grouping.span, choices.queries - first_query)),
        words_(words),
        bitmap_(shared_memory<uint32_t>() + kReservedWords),
        ranks_(bitmap_ + words) {}

  /// By the whole block. The list starts at `first`.
  OARLOCK_DEVICE SharedList run(int64_t first, bool* is_bad) {
    for (const int query : share_of_block(queries_)) {
      is_bad[query] = false;
    }
    SharedList list{first, 0, INT32_MAX};
    Survey survey;
    int32_t count = 0;
    for (int32_t from = 0; from != INT32_MAX; from = survey.next_block) {
      survey = mark_blocks(from, is_bad);
      const int32_t found = list_blocks(from, count, first);
      if (survey.first_partial != INT32_MAX && is_in_bitmap(survey.first_partial - from)) {
        list.in_range = rank_of(survey.first_partial - from) * choices_.block_size;
      }
      if (out_.mask_words > 0) write_masks(from, first, {count, count + found});
      count += found;
      __syncthreads();
    }
    if (count > 0) {
      list.columns = survey.end_key - (survey.last_block - (count - 1)) * choices_.block_size;
    }
    return list;
  }

 private:
  [[nodiscard]] OARLOCK_DEVICE bool is_in_bitmap(int32_t place) const {
    return place >= 0 && place < words_ * kWordBits;
  }

  [[nodiscard]] OARLOCK_DEVICE int32_t rank_of(int32_t place) const {
    const uint32_t lower = bitmap_[place / kWordBits] & ((1U << place % kWordBits) - 1);
    return static_cast<int32_t>(ranks_[place / kWordBits]) + __popcll(lower);
  }

  /// A query gets a power of two of the threads, so that each thread seldom changes lists.
  template <class Visit>
  OARLOCK_DEVICE void for_each_choice(Visit visit) const {
    int team = thread_count();
    while (team > 1 && team * queries_ > thread_count()) {
      team /= 2;
    }
    for (int query = thread_index() / team; query < queries_; query += thread_count() / team) {
      const void* list = choices_.list_of(head_, first_query_ + query);
      const Range range = choices_.range_of(head_, first_query_ + query);
      for (int64_t entry = thread_index() % team; entry < choices_.entries; entry += team) {
        visit(query, choices_.at(list, entry, range));
      }
    }
  }

  OARLOCK_DEVICE Survey mark_blocks(int32_t from, bool* is_bad) const {
    for (const int word : share_of_block(words_)) {
      bitmap_[word] = 0;
    }
    __syncthreads();
    Survey own;
    for_each_choice([&](int query, const Choice& choice) {
      if (choice.is_bad) is_bad[query] = true;
      if (!choice.counts()) return;
      if (choice.is_partial) own.first_partial = smaller(own.first_partial, choice.block);
      own.last_block = larger(own.last_block, choice.block);
      own.end_key = larger(own.end_key, choice.keys.end);
      if (const int32_t place = choice.block - from; is_in_bitmap(place)) {
        atomicOr(bitmap_ + place / kWordBits, 1U << place % kWordBits);
      } else if (place > 0) {
        own.next_block = smaller(own.next_block, choice.block);
      }
    });
    __syncthreads();
    return reduce_block(own, [](Survey one, Survey other) {
      return Survey{smaller(one.next_block, other.next_block),
                    smaller(one.first_partial, other.first_partial),
                    larger(one.last_block, other.last_block), larger(one.end_key, other.end_key)};
    });
  }

  /// After the `count` that the list has. Gives how many.
  OARLOCK_DEVICE int32_t list_blocks(int32_t from, int32_t count, int64_t first) const {
    const int each = ceil_div(words_, thread_count());
    const int begin = smaller(thread_index() * each, words_);
    const int end = smaller(begin + each, words_);
    int32_t own = 0;
    for (int word = begin; word < end; ++word) {
      own += __popcll(bitmap_[word]);
    }
    const elementwise::Scanned<int32_t> sums = elementwise::scan_block(own);
    int32_t rank = count + sums.before;
    for (int word = begin; word < end; ++word) {
      ranks_[word] = rank;
      for (uint32_t bits = bitmap_[word]; bits != 0; bits &= bits - 1) {
        const int lowest = __popcll(~bits & (bits - 1));
        out_.entries[first + rank++] = (from + word * kWordBits + lowest) * choices_.block_size;
      }
    }
    __syncthreads();
    return sums.total;
  }

  OARLOCK_DEVICE void write_masks(int32_t from, int64_t first, Range ranks) const {
    AtomicWord* masks = out_.masks + (first + ranks.first) * out_.mask_words;
    for (const int word : share_of_block((ranks.end - ranks.first) * out_.mask_words)) {
      masks[word] = 0;
    }
    __syncthreads();
    const int32_t joined = out_.writer.grouping.joined;
    for_each_choice([&](int query, const Choice& choice) {
      if (const int32_t place = choice.block - from; choice.counts() && is_in_bitmap(place)) {
        out_.mark(first + rank_of(place), query * joined, joined);
      }
    });
  }

  const Choices& choices_;
  const Listing& out_;
  int64_t head_;
  int64_t first_query_;
  int queries_;
  int words_;
  uint32_t* bitmap_;
  /// For each word of it, the place in the list of its first block.
  uint32_t* ranks_;
};

/// Each group has room for `capacity` entries.
__global__ void __launch_bounds__(kMostUnionThreads)
    list_chosen_keys(const Choices choices, const Listing out, int64_t capacity, int words,
                     bool* is_bad) {
  const Grouping& grouping = out.writer.grouping;
  for (const int64_t item : items_of_block(choices.heads.count() * grouping.groups())) {
    const int64_t head = item / grouping.groups();
    const int64_t group = item % grouping.groups();
    const int64_t first_query = group * grouping.span;
    const SharedList list =
        UnionFinder(choices, out, head, first_query, words)
            .run(item * capacity, is_bad + head * choices.queries + first_query);
    if (thread_index() == 0) out.lists[item] = list;
    const int64_t owners = grouping.owners_in_group();
    for (int64_t own = warp_index(); own < owners; own += thread_count() / kWarp) {
      out.write_tasks(head, group * owners + own, list);
    }
  }
}

// Where rows are keys, the indices are sorted by their group of keys.

/// Gives each index a number, with the last queries first. Under a causal mask, the queries that
/// have only a part of a block then end its list.
struct NumberedChoices {
  [[nodiscard]] OARLOCK_DEVICE int64_t head_of(int64_t number) const {
    return number / all.entries / all.queries;
  }
  [[nodiscard]] OARLOCK_DEVICE int32_t query_of(int64_t number) const {
    return static_cast<int32_t>(all.queries - 1 - number / all.entries % all.queries);
  }
  OARLOCK_DEVICE Choice operator[](int64_t number) const {
    const int64_t head = head_of(number);
    const int32_t query = query_of(number);
    return all.at(all.list_of(head, query), number % all.entries, all.range_of(head, query));
  }

  Choices all;
};

__global__ void __launch_bounds__(kPlanningThreads) write_key_tasks(const Listing out) {
  const Grouping& grouping = out.writer.grouping;
  for (const int64_t item : items_of_warp(out.writer.heads * grouping.owners())) {
    out.write_tasks(item / grouping.owners(), item % grouping.owners(),
                    out.lists[item / grouping.owners_in_group()]);
  }
}

void list_choosing_queries(const Call& call, const Choices& all, const Listing out) {
  const NumberedChoices choices{all};
  const int64_t count = times(all.heads.count() * all.queries, all.entries);
  const int64_t groups = out.writer.grouping.groups();
  const int64_t lists = all.heads.count() * groups;
  const int32_t members = out.writer.grouping.span / all.block_size;
  const elementwise::Indices keys = elementwise::new_indices(call, count, lists >= INT32_MAX);
  call.for_each(count, [=] __device__(int64_t number) {
    const Choice choice = choices[number];
    keys.set(number,
             choice.counts() ? choices.head_of(number) * groups + choice.block / members : lists);
  });
  const elementwise::Keyed sorted = elementwise::sorted_by_key(call, {keys}, count, lists + 1);

  // The sort is stable, so a query's choices within a group stay together. They get one entry.
  auto* ranks = call.room<int64_t>(count + 1);
  call.for_each(count, [=] __device__(int64_t place) {
    const bool repeats =
        place > 0 && sorted.keys[place - 1] == sorted.keys[place] &&
        choices.query_of(sorted.entries[place - 1]) == choices.query_of(sorted.entries[place]);
    ranks[place] = repeats ? 0 : 1;
  });
  elementwise::scan(call, ranks, count);
  call.for_each(lists, [=] __device__(int64_t list) {
    const int64_t first = sorted.keys.lower_bound(0, count, list);
    const int64_t end = sorted.keys.lower_bound(first, count, list + 1);
    out.lists[list] = {ranks[first], static_cast<int32_t>(ranks[end] - ranks[first]), INT32_MAX};
  });
  call.for_each(count, [=] __device__(int64_t place) {
    if (sorted.keys[place] == lists) return;
    SharedList& list = out.lists[sorted.keys[place]];
    const int64_t rank = ranks[place + 1] - 1;
    const Choice choice = choices[sorted.entries[place]];
    out.entries[rank] = choices.query_of(sorted.entries[place]);
    out.mark(rank, choice.block % members * choices.all.block_size, choices.all.block_size);
    if (choice.is_partial) atomicMin(&list.in_range, static_cast<int32_t>(rank - list.first));
  });
}

}  // namespace

PlanView plan_chosen_keys(const Call& call, const PlanRequest& request, Ranges ranges,
                          PlanHeads heads, ChosenLists& lists) {
  const Choices choices = choices_of(call, ranges, heads);
  const int64_t fitting = larger(request.panel_height / request.joined, 1);
  const int64_t members = smaller(fitting, choices.queries);
  const int64_t chosen = smaller<int64_t>(choices.entries, choices.blocks);
  const double crowding = static_cast<double>(members * chosen) / larger(choices.blocks, 1);
  PlanRequest own = request;
  if (!suits_panels(own.panel_height, own.joined * larger(crowding, 1.0))) own.panel_height = 0;

  const int64_t sharing = own.panel_height > 0 ? members : 1;
  const int64_t capacity = smaller<int64_t>(sharing * chosen, choices.blocks);
  const Grouping grouping =
      grouping_for(call, own, heads.count(), 1, capacity * choices.block_size);
  const int64_t groups = heads.count() * grouping.groups();
  const int32_t mask_words = sharing > 1 ? own.panel_height / kMaskRows : 0;
  const auto [shared, entries, masks, is_bad] = call.rooms<SharedList, int32_t, AtomicWord, bool>(
      {groups, times(groups, capacity), times(groups, capacity * mask_words),
       heads.count() * choices.queries});
  const Listing out{TaskWriter::make(call, grouping, heads.count()),
                    shared,
                    entries,
                    masks,
                    mask_words,
                    choices.block_size};

  const auto words = static_cast<int>(
      smaller<int64_t>(ceil_div<int64_t>(choices.blocks, kWordBits), kMostBitmapWords));
  int threads = call.chip().warp;
  while (threads < kMostUnionThreads && 4 * int64_t{threads} < sharing * choices.entries + words) {
    threads *= 2;
  }
  const int shared_bytes = (kReservedWords + 2 * words) * int{sizeof(uint32_t)};
  call.launch(list_chosen_keys, {groups, threads, shared_bytes}, choices, out, capacity, words,
              is_bad);
  const PlanView plan = out.plan();
  lists = {shared,        entries,        plan.masks.data, is_bad, mask_words, choices.block_size,
           grouping.span, grouping.joined};
  return plan;
}

PlanView plan_choosing_queries(const Call& call, const PlanRequest& request, Ranges ranges,
                               PlanHeads heads) {
  const Choices choices = choices_of(call, ranges, heads);
  const double density = static_cast<double>(choices.entries) / larger(choices.blocks, 1);
  PlanRequest own = request;
  if (!suits_panels(own.panel_height,
                    larger<double>(choices.block_size, density * own.panel_height))) {
    own.panel_height = 0;
  }
  const Grouping grouping =
      grouping_for(call, own, heads.count(), choices.block_size, choices.queries);
  const int64_t capacity =
      times(heads.count() * choices.queries, smaller(choices.entries, grouping.groups()));
  const int32_t mask_words = grouping.span > choices.block_size ? own.panel_height / kMaskRows : 0;
  const auto [lists, entries, masks] = call.rooms<SharedList, int32_t, AtomicWord>(
      {heads.count() * grouping.groups(), capacity, capacity * mask_words});
  const Listing out{
      TaskWriter::make(call, grouping, heads.count()), lists, entries, masks, mask_words, 1};
  call.fill(masks, 0, capacity * mask_words * int64_t{sizeof(AtomicWord)});
  list_choosing_queries(call, choices, out);
  call.launch(write_key_tasks, warps_for(call, heads.count() * grouping.owners()), out);
  return out.plan();
}

}  // namespace oarlock::gpu::attention
