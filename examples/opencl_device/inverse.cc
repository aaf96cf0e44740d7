// A work item for each matrix, which it reduces beside an identity, with partial pivoting. The
// host takes the rare matrix whose result is in doubt.
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels.h"
#include "runtime.h"

namespace opencl {
namespace {

constexpr const char* kInverseSource = R"(
double size_of(double2 z) { return fabs(z.x) + fabs(z.y); }

double2 reciprocal(double2 z) {
  const double size = size_of(z);
  const double2 unit = z / size;
  return (double2)(unit.x, -unit.y) / dot(unit, unit) / size;
}

double one_norm(global const double2* half_of_table, long n) {
  double most = 0;
  for (long column = 0; column < n; ++column) {
    double sum = 0;
    for (long row = 0; row < n; ++row) {
      const double2 z = half_of_table[2 * n * row + column];
      sum += hypot(z.x, z.y);
    }
    most = isnan(sum) || sum > most ? sum : most;
  }
  return most;
}

/// Returns the size of the largest pivot.
double eliminate(global double2* table, long n) {
  double largest = 0;
  for (long step = 0; step < n; ++step) {
    global double2* own = table + 2 * n * step;
    global double2* best = own;
    for (global double2* row = own; row < table + 2 * n * n; row += 2 * n) {
      if (size_of(row[step]) > size_of(best[step])) best = row;
    }
    if (size_of(best[step]) == 0) return INFINITY;
    largest = fmax(largest, size_of(best[step]));

    const double2 factor = reciprocal(best[step]);
    for (long column = step; column < 2 * n; ++column) {
      const double2 entry = best[column];
      best[column] = own[column];
      own[column] = entry;
    }
    for (global double2* row = table; row < table + 2 * n * n; row += 2 * n) {
      if (row == own) continue;
      const double2 multiple = times(row[step], factor);
      for (long column = step; column < 2 * n; ++column) row[column] -= times(multiple, own[column]);
    }
    for (long column = step; column < 2 * n; ++column) own[column] = times(own[column], factor);
  }
  return largest;
}

kernel void invert(long count, long n, TENSOR(a), global double2* tables, TENSOR(y), TENSOR(doubts),
                   TENSOR(info), TENSOR(rcond)) {
  const long matrix = get_global_id(0);
  if (matrix >= count) return;
  global double2* table = tables + matrix * 2 * n * n;
  for (long row = 0; row < n; ++row) {
    for (long column = 0; column < n; ++column) {
      table[2 * n * row + column] = get_complex(AT(a), (matrix * n + row) * n + column);
      table[2 * n * row + n + column] = (double2)(row == column, 0);
    }
  }
  const double norm = one_norm(table, n);
  const double pivot = eliminate(table, n);
  for (long place = 0; place < n * n; ++place) {
    set_complex(AT(y), matrix * n * n + place, table[2 * n * (place / n) + n + place % n]);
  }
  const double y_norm = one_norm(table + n, n);
  const bool in_float = y_type == FLOAT + 32 || y_type == COMPLEX + 64;
  const double epsilon = in_float ? FLT_EPSILON : DBL_EPSILON;
  const double most = (in_float ? FLT_MAX : DBL_MAX) * 0x1p-16;
  const bool is_trusted =
      norm < most && y_norm < most && pivot <= (n + 1) * norm &&
      fmax(norm, pivot) * y_norm * 8 * epsilon < 1;
  set_whole(AT(doubts), matrix, !is_trusted);
  if (rcond_type == 0) return;
  set_whole(AT(info), matrix, 0);
  set_real(AT(rcond), matrix, n == 0 ? 1 : fmin(1 / (norm * y_norm), 1));
}
)";

/// Returns for each matrix whether its result is in doubt.
std::vector<int32_t> invert(const Call& call, int64_t count, const Elements& info,
                            const Elements& rcond) {
  const AnyView a = call.input("a");
  const View<int32_t> flags = call.scratch<int32_t>(count);
  Program(kInverseSource, call)
      .launch("invert", count, a.shape(-1), a, scratch<double>(call, 4 * a.size()),
              call.output("y"), flags, info, rcond);
  std::vector<int32_t> doubts(count);
  if (count > 0) read(flags, 0, count * kInt32.bytes(), doubts.data(), call.stream());
  return doubts;
}

/// Has the host invert one matrix again.
Call::Verdict look_again(const Call& call, int64_t matrix) {
  const AnyView a = call.input("a");
  const AnyView y = call.output("y");
  const int64_t n = a.shape(-1);
  std::vector<std::byte> given(n * n * a.dtype().bytes());
  std::vector<std::byte> result(n * n * y.dtype().bytes());
  read(a, matrix * std::ssize(given), std::ssize(given), given.data(), call.stream());
  const Call::Verdict verdict = call.invert_on_host(a.dtype(), n, given.data(), result.data());
  write(result.data(), std::ssize(result), y, matrix * std::ssize(result), call.stream());
  return verdict;
}

template <class T>
void write_one(T value, const AnyView& to, int64_t place, const Call& call) {
  write(&value, sizeof(T), to, place * int64_t{sizeof(T)}, call.stream());
}

/// Such as " at index (4, 1)".
std::string place_in_batch(const AnyView& a, int64_t matrix) {
  if (a.rank() == 2) return "";
  std::string text;
  for (int axis = a.rank() - 3; axis >= 0; --axis) {
    text.insert(0, (axis > 0 ? ", " : "") + std::to_string(matrix % a.shape(axis)));
    matrix /= a.shape(axis);
  }
  return " at index " + (a.rank() > 3 ? "(" + text + ")" : text);
}

}  // namespace

void inverse_ex(const Call& call) {
  const AnyView info = call.output("info");
  const AnyView rcond = call.output("rcond");
  const std::vector<int32_t> doubts = invert(call, info.size(), info, rcond);
  for (int64_t matrix = 0; matrix < info.size(); ++matrix) {
    if (doubts[matrix] == 0) continue;
    const Call::Verdict verdict = look_again(call, matrix);
    write_one(verdict.info, info, matrix, call);
    if (rcond.dtype() == kFloat32) {
      write_one(static_cast<float>(verdict.rcond), rcond, matrix, call);
    } else {
      write_one(verdict.rcond, rcond, matrix, call);
    }
  }
}

void inverse(const Call& call) {
  const AnyView a = call.input("a");
  if (a.size() == 0) return;
  const int64_t count = a.size() / a.shape(-1) / a.shape(-1);
  const std::vector<int32_t> doubts = invert(call, count, {}, {});
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    const int step = doubts[matrix] != 0 ? look_again(call, matrix).info : 0;
    if (step == 0) continue;
    fail<SingularMatrixError>("the matrix", place_in_batch(a, matrix), " is singular (pivot ", step,
                              " is zero)", a.rank() > 2 ? "; inverse_ex returns the others" : "");
  }
}

}  // namespace opencl
