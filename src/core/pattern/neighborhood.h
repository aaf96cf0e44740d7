// Windows on a grid, as NATTEN defines them.
#pragma once

#include <cstdint>
#include <span>

#include "core/pattern/formula.h"

namespace oarlock {

inline constexpr size_t kMostGridAxes = 3;

/// Gives the number of tokens, or throws.
int64_t check_grid(std::span<const GridAxis> axes);

/// The axes have been checked.
FormulaPtr neighborhood_rule(std::span<const GridAxis> axes);

/// From the words that follow its first. Null if they are no grid of this shape.
FormulaPtr decode_neighborhood(Extent shape, std::span<const int64_t> words);

}  // namespace oarlock
