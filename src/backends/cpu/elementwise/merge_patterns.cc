// Unions and intersections. A first pass merges each block's indices into bits, which tell how
// large the result is. A second moves columns and values by those bits.
#include <utility>

#include "backends/cpu/elementwise/pair_blocks.h"
#include "backends/cpu/elementwise/traversals.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

constexpr int kBlockRoom = PatternPair::kMostWork + kSlack;

/// One thread's scratch for writing the result of a merged block.
class BlockWriter {
 public:
  BlockWriter(const Job& job, const PatternPair& pair, const AnyArray& a, const AnyArray& b)
      : job_(job),
        pair_(pair),
        values_{Strip(a.values()), Strip(b.values())},
        is_union_(job.traversal == Traversal::kUnion),
        item_bytes_(std::max<int64_t>(job.dtype.bytes(), sizeof(int64_t))),
        items_(kBlockRoom, 3 * item_bytes_) {}

  /// Returns how many entries the result has in this block.
  int start(const Block& block, const MergedWord* words, int word_count) {
    block_ = block;
    Matches matches{places(kA), places(kB)};
    if (is_union_) {
      matches.has_a = presence(kA);
      matches.has_b = presence(kB);
    }
    matched_ = job_.kernels->find_matches(words, word_count, matches);
    count_ = is_union_ ? block[kA].count() + block[kB].count() - matched_ : matched_;
    return count_;
  }

  /// Where each whole row ends in the result, counting from the block's first entry.
  const int32_t* row_ends() {
    const int rows = block_[kA].whole_rows();
    int32_t* in_a = &ends_[0];
    int32_t* in_b = &ends_[kBlockRoom];
    int32_t* ends = &ends_[int64_t{2} * kBlockRoom];
    block_[kA].find_row_ends(pair_[kA], in_a);
    job_.kernels->count_below(places(kA), matched_, in_a, rows, counts_.data(), ends);
    if (!is_union_) return ends;
    block_[kB].find_row_ends(pair_[kB], in_b);
    for (int row = 0; row < rows; ++row) {
      ends[row] = in_a[row] + in_b[row] - ends[row];
    }
    return ends;
  }

  /// Writes them to `to`, or else to scratch.
  const void* columns(DType index, void* to) {
    if (to == nullptr) to = items(kResult);
    if (is_union_) {
      job_.kernels->unite(Operation::kEither, index)(
          to, share(kA, pair_[kA].indices.strip(), index),
          share(kB, pair_[kB].indices.strip(), index), count_);
    } else {
      pick_matches(kA, pair_[kA].indices.strip(), index, to);
    }
    return to;
  }

  void write_values(const Strip& out) {
    const DType dtype = job_.dtype;
    void* to = out.step == 1 ? out.writable() : items(kResult);
    if (is_union_) {
      job_.kernels->unite(job_.operation, dtype)(to, share(kA, values_[kA], dtype),
                                                 share(kB, values_[kB], dtype), count_);
    } else {
      for (const int operand : {kA, kB}) {
        pick_matches(operand, values_[operand], dtype, items(operand));
      }
      job_.kernels->combine(job_.operation, dtype)(to, {items(kA)}, {items(kB)}, count_);
    }
    if (out.step != 1) scatter(to, count_, dtype, out.writable(), out.step);
  }

 private:
  static constexpr int kResult = 2;

  void pick_matches(int operand, const Strip& all, DType dtype, void* to) {
    convert_at(all.from(block_[operand].from.entry), places(operand), count_, dtype, to);
  }

  Share share(int operand, const Strip& all, DType dtype) {
    const Stretch& stretch = block_[operand];
    const Strip own = all.from(stretch.from.entry);
    // The kernel reads on past the block: to the array's end, or what another thread is writing.
    const bool is_safe = stretch.to.entry + kSlack <= pair_[operand].entries && !job_.out;
    if (is_safe && own.is_plain(dtype)) return {own.data, presence(operand)};
    convert(own, stretch.count(), dtype, items(operand));
    return {items(operand), presence(operand)};
  }

  [[nodiscard]] std::byte* items(int slot) const {
    return &items_[slot * item_bytes_ * kBlockRoom];
  }
  [[nodiscard]] int32_t* places(int64_t operand) const { return &places_[operand * kBlockRoom]; }
  [[nodiscard]] Presence* presence(int64_t operand) const {
    return &presence_[operand * Merger::kMostWords];
  }

  const Job& job_;
  const PatternPair& pair_;
  std::array<Strip, 2> values_;
  bool is_union_;
  int64_t item_bytes_;
  Buffer<std::byte> items_;
  Buffer<int32_t> places_{kBlockRoom, 2};
  Buffer<int32_t> ends_{kBlockRoom, 3};
  Buffer<Presence> presence_{Merger::kMostWords, 2};
  Buffer<uint64_t> counts_{kBlockRoom / 64 + 1, 2};
  Block block_{};
  int matched_ = 0;
  int count_ = 0;
};

template <class Worker>
void share_blocks(const PatternPair& pair, const Worker& worker) {
  parallel_workers(pair.block_count(), threads_for(2 * static_cast<double>(pair.work())), worker);
}

bool take_block(TaskQueue& queue) {
  return queue.take(tasks_per_page(int64_t{4} * PatternPair::kWork));
}

/// What the first pass keeps of a block.
struct MergedBlock {
  Block block;
  int word_count;
  int64_t entries;  ///< the result's: first those in the block, and then those before it
};

AnyArray merge_into_new(const Job& job, const AnyArray& a, const AnyArray& b) {
  const PatternPair pair(a, b);
  const Buffer<MergedBlock> merged(pair.block_count());
  const Buffer<MergedWord> all_words(pair.block_count(), Merger::kMostWords);
  const auto words_of = [&](int64_t number) { return &all_words[number * Merger::kMostWords]; };
  share_blocks(pair, [&](TaskQueue& queue) {
    Merger merger(*job.kernels, pair);
    for (Block block{}; take_block(queue);) {
      block = pair.block(queue.task(), block);
      for (const int operand : {kA, kB}) {
        job.check(pair[operand], block[operand].from, block[operand].to);
      }
      MergedWord* words = words_of(queue.task());
      const int word_count = merger.merge(block, words);
      const int twins = job.kernels->count_twins(words, word_count);
      const int both = block[kA].count() + block[kB].count();
      merged[queue.task()] = {block, word_count,
                              job.traversal == Traversal::kUnion ? both - twins : twins};
    }
  });

  int64_t entries = 0;
  for (int64_t number = 0; number < pair.block_count(); ++number) {
    entries += std::exchange(merged[number].entries, entries);
  }
  AnyArray result = sparse::new_csr(job.shape, entries, sparse::index_type(a, b), job.dtype);
  share_blocks(pair, [&](TaskQueue& queue) {
    BlockWriter writer(job, pair, a, b);
    while (take_block(queue)) {
      const auto& [block, word_count, first] = merged[queue.task()];
      writer.start(block, words_of(queue.task()), word_count);
      block[kA].set_row_ends(result, writer.row_ends(), first);
      writer.columns(result.indices().dtype(), Strip(result.indices()).from(first).writable());
      writer.write_values(Strip(result.values()).from(first));
    }
  });
  return result;
}

/// The place among `out`'s entries that matches a cut through both operands.
int64_t place_in(const sparse::Compressed& out, const PatternPair& pair, const sparse::Cut& in_a,
                 const sparse::Cut& in_b) {
  const int64_t row = in_a.row;
  int64_t before = -1;
  if (in_a.entry > pair[kA].offsets[row]) before = pair[kA].indices[in_a.entry - 1];
  if (in_b.entry > pair[kB].offsets[row]) {
    before = std::max(before, pair[kB].indices[in_b.entry - 1]);
  }
  if (before < 0) return out.offsets[row];
  return out.indices.lower_bound(out.offsets[row], out.offsets[row + 1], before + 1);
}

bool has_pattern(const sparse::Compressed& out, const Stretch& stretch, BlockWriter& writer) {
  const int32_t* ends = writer.row_ends();
  for (int row = 0; row < stretch.whole_rows(); ++row) {
    if (out.offsets[stretch.from.row + row + 1] != stretch.from.entry + ends[row]) return false;
  }
  const auto* columns = static_cast<const int64_t*>(writer.columns(kInt64, nullptr));
  return out.indices.visit([&](const auto* given) {
    return std::equal(columns, columns + stretch.count(), given + stretch.from.entry);
  });
}

/// Merges twice, so as to keep nothing, and to write nothing unless the whole pattern fits.
void merge_into_given(const Job& job, const AnyArray& a, const AnyArray& b, const AnyArray& given) {
  const PatternPair pair(a, b);
  const sparse::Compressed out(given);
  for (const bool writes : {false, true}) {
    share_blocks(pair, [&](TaskQueue& queue) {
      Merger merger(*job.kernels, pair);
      BlockWriter writer(job, pair, a, b);
      const Buffer<MergedWord> words(Merger::kMostWords);
      for (Block block{}; take_block(queue);) {
        block = pair.block(queue.task(), block);
        const int count = writer.start(block, words.data(), merger.merge(block, words.data()));
        Stretch own = block[kA];
        own.from.entry = place_in(out, pair, block[kA].from, block[kB].from);
        own.to.entry = place_in(out, pair, block[kA].to, block[kB].to);
        if (writes) {
          writer.write_values(Strip(given.values()).from(own.from.entry));
        } else if (own.to.entry - own.from.entry != count || !has_pattern(out, own, writer)) {
          refuse_pattern_of_out(job.who);
        }
      }
    });
  }
}

}  // namespace

AnyArray merge_patterns(const Job& job, const AnyArray& a, const AnyArray& b) {
  if (!job.out) return merge_into_new(job, a, b);
  merge_into_given(job, a, b, *job.out);
  return *job.out;
}

}  // namespace oarlock::cpu::elementwise
