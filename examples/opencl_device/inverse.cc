// A work item for each matrix, which it reduces beside an identity, with partial pivoting.
#include <algorithm>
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

/// Returns the step that met a zero pivot, counted from 1, or else 0.
int eliminate(global double2* table, long n) {
  for (long step = 0; step < n; ++step) {
    global double2* own = table + 2 * n * step;
    global double2* best = own;
    for (global double2* row = own; row < table + 2 * n * n; row += 2 * n) {
      if (size_of(row[step]) > size_of(best[step])) best = row;
    }
    if (size_of(best[step]) == 0) return step + 1;

    const double2 factor = reciprocal(best[step]);
    for (long column = step; column < 2 * n; ++column) {
      const double2 entry = best[column];
      best[column] = own[column];
      own[column] = entry;
    }
    for (global double2* row = table; row < table + 2 * n * n; row += 2 * n) {
      if (row == own) continue;
      const double2 multiple = all(row[step] == own[step]) ? (double2)(1, 0) : times(row[step], factor);
      for (long column = step; column < 2 * n; ++column) row[column] -= times(multiple, own[column]);
    }
    for (long column = step; column < 2 * n; ++column) own[column] = times(own[column], factor);
  }
  return 0;
}

kernel void invert(long count, long n, TENSOR(a), global double2* tables, TENSOR(y), TENSOR(info),
                   TENSOR(rcond)) {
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
  const int step = isfinite(norm) ? eliminate(table, n) : 0;
  const bool worked = isfinite(norm) && step == 0;
  for (long place = 0; place < n * n; ++place) {
    set_complex(AT(y), matrix * n * n + place,
                worked ? table[2 * n * (place / n) + n + place % n] : (double2)(NAN));
  }
  set_whole(AT(info), matrix, step);
  if (rcond_type == 0) return;
  const double verdict = n == 0 ? 1 : 1 / (norm * one_norm(table + n, n));
  set_real(AT(rcond), matrix, worked ? verdict : step != 0 ? 0 : NAN);
}
)";

void invert(const Call& call, const AnyView& info, const Elements& rcond) {
  const AnyView a = call.input("a");
  Program(kInverseSource, call)
      .launch("invert", info.size(), a.shape(-1), a, scratch<double>(call, 4 * a.size()),
              call.output("y"), info, rcond);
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
  invert(call, call.output("info"), call.output("rcond"));
}

void inverse(const Call& call) {
  const AnyView a = call.input("a");
  if (a.size() == 0) return;
  const View<int32_t> info = call.scratch<int32_t>(a.size() / a.shape(-1) / a.shape(-1));
  invert(call, info, {});

  std::vector<int32_t> steps(info.size());
  read(info, 0, info.size() * kInt32.bytes(), steps.data(), call.stream());
  const auto singular =
      std::find_if(steps.begin(), steps.end(), [](int step) { return step != 0; });
  if (singular == steps.end()) return;
  fail<SingularMatrixError>("the matrix", place_in_batch(a, singular - steps.begin()),
                            " is singular (pivot ", *singular, " is zero)",
                            a.rank() > 2 ? "; inverse_ex returns the others" : "");
}

}  // namespace opencl
