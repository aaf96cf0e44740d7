// Adding tuned kernels to an instruction set's back end.
#pragma once

#include <initializer_list>

#include "core/call.h"

namespace oarlock::cpu {

using Accepted = std::initializer_list<const char*>;

void add_kernel(Backend& backend, const char* op, DType dtype, void (*run)(Call&),
                Accepted accepts = {});

/// One for each of `Types`, from a lambda such as `[]<class T>(Call& call) { ... }`.
template <class... Types, class Body>
void add_kernels(Backend& backend, const char* op, Body /*body*/, Accepted accepts = {}) {
  (add_kernel(
       backend, op, dtype_of<Types>(), [](Call& call) { Body().template operator()<Types>(call); },
       accepts),
   ...);
}

}  // namespace oarlock::cpu
