// The walk over dense lines: the fewest axes that describe every array, cut into tiles.
#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "backends/cpu/elementwise/tiles.h"
#include "base/arithmetic.h"
#include "base/parallel.h"
#include "core/layout.h"

namespace oarlock::cpu::elementwise {
namespace {

/// The operands' courses, and then the result's.
using Courses = std::array<Course, 3>;
constexpr int kOut = 2;

/// A size, and each course's two strides.
struct WalkAxis {
  int64_t size = 1;
  std::array<int64_t, 3> strides{};
  std::array<int64_t, 3> row_strides{};

  [[nodiscard]] bool continues(const WalkAxis& inner) const {
    for (size_t course = 0; course < strides.size(); ++course) {
      if (strides[course] != inner.strides[course] * inner.size ||
          row_strides[course] != inner.row_strides[course] * inner.size) {
        return false;
      }
    }
    return true;
  }
};

bool any_has_rows(const Courses& courses) {
  return std::ranges::any_of(courses, &Course::has_rows);
}

/// Changes the courses to the shape that it returns, which has two axes or more.
Dims simplify(const Dims& shape, Courses& courses) {
  std::vector<WalkAxis> given;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    WalkAxis& own = given.emplace_back(WalkAxis{.size = shape[axis]});
    for (size_t course = 0; course < courses.size(); ++course) {
      own.strides[course] = courses[course].strides[axis];
      own.row_strides[course] = courses[course].row_strides[axis];
    }
  }
  if (!any_has_rows(courses)) {
    std::ranges::sort(given, {},
                      [](const WalkAxis& axis) { return -std::abs(axis.strides[kOut]); });
  }
  std::vector<WalkAxis> axes;
  for (WalkAxis axis : given) {
    if (!axes.empty() && axes.back().continues(axis)) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  if (axes.empty() || axes.back().row_strides != WalkAxis{}.row_strides) axes.emplace_back();
  if (axes.size() == 1) axes.emplace(axes.begin());

  Dims simple;
  for (Course& course : courses) {
    course.strides = course.row_strides = {};
  }
  for (const WalkAxis& axis : axes) {
    simple.push_back(axis.size);
    for (size_t course = 0; course < courses.size(); ++course) {
      courses[course].strides.push_back(axis.strides[course]);
      courses[course].row_strides.push_back(axis.row_strides[course]);
    }
  }
  return simple;
}

/// A task is one tile wide, and has a band of lines.
struct Tiling {
  Tiling(const Courses& courses, int64_t width) {
    // From this width, a line at a time, where it lies, beats copying several together.
    const int64_t wide = any_has_rows(courses) ? 24 : 256;
    const bool is_transposed = std::ranges::any_of(courses, &Course::is_transposed);
    columns = static_cast<int>(std::min<int64_t>(width, is_transposed ? 64 : kStretch));
    band = kStretch / columns;
    lines = columns >= wide && !is_transposed ? 1 : band;
  }

  int columns;
  int band;
  int lines;
};

}  // namespace

void combine_lines(const Job& job, const Dims& shape, const Walked& out, const Walked& a,
                   const Walked& b) {
  const int64_t count = element_count(shape);
  if (count == 0) return;
  Courses courses{Course(a, shape.size()), Course(b, shape.size()), Course(out, shape.size())};
  const Dims axes = simplify(shape, courses);
  const Dims planes = leading_dims(axes, 2);
  const int64_t height = axes[planes.size()];
  const int64_t width = axes[planes.size() + 1];
  const Tiling tiling(courses, width);
  const int64_t across = ceil_div(width, tiling.columns);
  const int64_t down = ceil_div(height, tiling.band);
  const int64_t tasks = element_count(planes) * down * across;
  const int64_t in_a_row = tasks_per_page(count / tasks * job.dtype.bytes());
  const Combine combine = job.kernels->combine(job.operation, job.dtype);

  parallel_workers(tasks, threads_for(static_cast<double>(count)), [&](TaskQueue& queue) {
    std::array access{TileAccess(job, courses[kA]), TileAccess(job, courses[kB]),
                      TileAccess(job, courses[kOut])};
    for (int64_t plane = 0; queue.take(in_a_row);) {
      const int64_t band = queue.task() / across;
      if (plane != band / down) {
        plane = band / down;
        for (TileAccess& own : access) {
          own.go_to_plane(plane, planes);
        }
      }
      Tile tile{band % down * tiling.band, 0, queue.task() % across * tiling.columns, 0};
      tile.columns = static_cast<int>(std::min<int64_t>(tiling.columns, width - tile.first_column));
      const int64_t end = std::min(tile.first_line + tiling.band, height);
      for (; tile.first_line < end; tile.first_line += tile.lines) {
        tile.lines = static_cast<int>(std::min<int64_t>(tiling.lines, end - tile.first_line));
        access[kOut].write(tile, combine, access[kA].read(tile), access[kB].read(tile));
      }
    }
  });
}

}  // namespace oarlock::cpu::elementwise
