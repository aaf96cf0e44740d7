// Checking a sparse array, so that nothing is ever read out of bounds.
#pragma once

#include <string>
#include <string_view>

#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// What an error is about: the argument `name` of `who`, or with no name, the array being made.
struct Subject {
  std::string_view who;
  std::string_view name{};
};

/// Such as "a's columns".
std::string part_name(const Subject& subject, std::string_view part);

/// Such as "CSR".
std::string_view storage_name(Storage storage);

/// Checks the shapes, types and devices of any array's parts. It reads no values.
void check_parts(const Subject& subject, const AnyArray& array);

/// The array with its offsets checked, and with all its indices plain: side by side, as int32 or
/// int64. Others are copied. Its parts must have been checked, and be on the CPU.
AnyArray with_checked_offsets(const Subject& subject, const AnyArray& array);

/// After that, throws if an index is out of range. Says whether all are sorted, without repeats.
bool check_indices(const Subject& subject, const AnyArray& array);

/// All three, for an array that comes from a user.
AnyArray checked(const Subject& subject, const AnyArray& array, bool* is_in_order = nullptr);

/// Plain indices, after a check that each is from 0 to below `limit`, the number of `what`.
Elements checked_coordinates(const Subject& subject, std::string_view part, const TensorView& view,
                             int64_t limit, std::string_view what);

}  // namespace oarlock::sparse
