#pragma once

#include <nanobind/nanobind.h>

namespace oarlock::python {

struct BoundOperator;

void bind_pattern(nanobind::module_& module);
void bind_packed_weight(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);
void bind_devices(nanobind::module_& module);
void bind_operators(nanobind::module_& module);
void bind_tracing(nanobind::module_& module, nanobind::class_<BoundOperator>& operators);
void bind_frameworks(nanobind::module_& module);

}  // namespace oarlock::python
