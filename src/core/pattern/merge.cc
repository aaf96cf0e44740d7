#include "core/pattern/merge.h"

#include <numeric>
#include <utility>

namespace oarlock {
namespace {

// Fewer keys than this are quicker to step through than to solve for.
constexpr int32_t kLeastKeysToSolve = 16;

/// The keys of a row that are not yet used up.
class RowCursor {
 public:
  explicit RowCursor(std::span<const KeyRun> runs) : rest_(runs) { refill(); }

  [[nodiscard]] bool done() const { return front_.count == 0; }
  [[nodiscard]] const KeyRun& front() const { return front_; }

  /// Removes and returns the keys of front() that are below `key`.
  KeyRun take_below(int64_t key) {
    const KeyRun taken = take_front(front_, count_below(front_, key));
    refill();
    return taken;
  }

 private:
  void refill() {
    if (front_.count > 0 || rest_.empty()) return;
    front_ = rest_.front();
    rest_ = rest_.subspan(1);
  }

  std::span<const KeyRun> rest_;
  KeyRun front_;
};

/// Puts first the cursor with the lower key or, if they are level, the finer step.
void order(RowCursor& a, RowCursor& b) {
  if (std::pair(b.front().start, b.front().step) < std::pair(a.front().start, a.front().step)) {
    std::swap(a, b);
  }
}

/// The x for which value * x leaves 1 when divided by `modulus`. The two must share no factor.
int64_t modular_inverse(int64_t value, int64_t modulus) {
  int64_t factor = 1;
  int64_t other_factor = 0;
  for (int64_t other = modulus; other != 0;) {
    const int64_t quotient = value / other;
    value = std::exchange(other, value - quotient * other);
    factor = std::exchange(other_factor, factor - quotient * other_factor);
  }
  return (factor + modulus) % modulus;
}

}  // namespace

KeyRun common_keys(KeyRun a, KeyRun b) {
  if (b.step == 1) std::swap(a, b);
  b = clip(b, a.start, int64_t{a.last()} + 1);
  if (a.step == 1 || b.count == 0) return b;

  // The Chinese remainder theorem gives the first of b's keys that is a's too.
  const int64_t gap = (a.step - (b.start - a.start) % a.step) % a.step;
  const int64_t factor = std::gcd(a.step, b.step);
  if (gap % factor != 0) return {};
  const int64_t period = a.step / factor;
  const int64_t skipped = gap / factor * modular_inverse(b.step / factor, period) % period;
  if (skipped >= b.count) return {};
  return {static_cast<int32_t>(b.start + skipped * b.step),
          static_cast<int32_t>(ceil_div(b.count - skipped, period)),
          static_cast<int32_t>(std::min(period * b.step, kMaxLength))};
}

void write_union(std::span<const KeyRun> a_runs, std::span<const KeyRun> b_runs, RunWriter& row) {
  RowCursor a(a_runs);
  RowCursor b(b_runs);
  while (!a.done() && !b.done()) {
    order(a, b);
    if (a.front().start < b.front().start) {
      row.add_run(a.take_below(b.front().start));
    } else {
      const bool a_covers_b = b.front().step % a.front().step == 0;
      b.take_below((a_covers_b ? a.front().last() : a.front().start) + 1);
    }
  }
  for (RowCursor& rest = a.done() ? b : a; !rest.done();) {
    row.add_run(rest.take_below(kMaxLength));
  }
}

void write_intersection(std::span<const KeyRun> a_runs, std::span<const KeyRun> b_runs,
                        RunWriter& row) {
  RowCursor a(a_runs);
  RowCursor b(b_runs);
  while (!a.done() && !b.done()) {
    order(a, b);
    const KeyRun& first = a.front();
    const KeyRun& second = b.front();
    const bool are_level = first.start == second.start;
    if (!are_level &&
        (first.count < kLeastKeysToSolve || first.step == 1 || first.last() < second.start)) {
      a.take_below(second.start);
      continue;
    }
    const int32_t last = std::min(first.last(), second.last());
    if (are_level && second.step % first.step == 0) {
      row.add_run({second.start, count_below(second, last + 1), second.step});
    } else if (are_level && second.start + second.step > last) {
      row.add_key(second.start);
    } else {
      row.add_run(common_keys(first, second));
    }
    a.take_below(last + 1);
    b.take_below(last + 1);
  }
}

}  // namespace oarlock
