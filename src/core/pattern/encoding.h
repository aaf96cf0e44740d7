// A pattern's formulas as a list of numbers, for storing.
//
// The list is records, each of which is a Formula::Kind, a count, and that many words. A rule's
// words are its own, and those of a union or an intersection are the numbers of earlier records.
// It ends with the number of each head's record.
#pragma once

#include <optional>

#include "oarlock/pattern.h"

namespace oarlock {

/// int64 [n], or nothing if the pattern was made as a table.
std::optional<Tensor> encode_formulas(const Pattern& pattern);

/// Checks everything, so stored data is safe here.
Pattern decode_formulas(const TensorView& words, const Dims& shape);

}  // namespace oarlock
