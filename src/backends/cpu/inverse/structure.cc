#include "backends/cpu/inverse/structure.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"

namespace oarlock::cpu {

InverseStructure::InverseStructure(int n)
    : n_(n),
      words_(ceil_div(n, 64)),
      entries_(n * words_),
      seen_(words_),
      row_of_(n),
      column_of_(n),
      seen_from_(n) {}

void InverseStructure::clear_zeros(const second_look::Matrix& a, const second_look::Matrix& y) {
  if (!read(a)) return;
  pair_up();
  for (int row = 0; row < n_; ++row) {
    search_from(row_of_[row]);
    for (int column = 0; column < n_; ++column) {
      const int pair = column_of_[column];
      if ((seen_[pair / 64] >> pair % 64 & 1) != 0) continue;
      for (int part = 0; part < y.parts; ++part) {
        y.set(row, column, part, 0);
      }
    }
  }
}

bool InverseStructure::read(const second_look::Matrix& a) {
  bool has_zero = false;
  std::fill(entries_.begin(), entries_.end(), 0);
  for (int row = 0; row < n_; ++row) {
    for (int column = 0; column < n_; ++column) {
      const bool is_zero = a.size(row, column) == 0;
      entries_[row * words_ + column / 64] |= uint64_t{is_zero ? 0U : 1U} << column % 64;
      has_zero = has_zero || is_zero;
    }
  }
  return has_zero;
}

void InverseStructure::pair_up() {
  std::fill(row_of_.begin(), row_of_.end(), kNone);
  std::fill(column_of_.begin(), column_of_.end(), kNone);
  for (int row = 0; row < n_; ++row) {
    // Each row on the way to a free column takes the next column, and frees its own.
    for (int column = search_from(row); column != kNone;) {
      row_of_[column] = seen_from_[column];
      column = std::exchange(column_of_[seen_from_[column]], column);
    }
  }
}

int InverseStructure::search_from(int row) {
  std::fill(seen_.begin(), seen_.end(), 0);
  queue_.assign(1, row);
  for (size_t place = 0; place < queue_.size() && std::ssize(queue_) <= n_; ++place) {
    const int from = queue_[place];
    for (int word = 0; word < words_; ++word) {
      uint64_t fresh = entries_[from * words_ + word] & ~seen_[word];
      for (seen_[word] |= fresh; fresh != 0; fresh &= fresh - 1) {
        const int column = word * 64 + std::countr_zero(fresh);
        seen_from_[column] = from;
        if (row_of_[column] == kNone) return column;
        queue_.push_back(row_of_[column]);
      }
    }
  }
  return kNone;
}

}  // namespace oarlock::cpu
