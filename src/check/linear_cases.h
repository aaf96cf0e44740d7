#pragma once

#include "check/case.h"

namespace oarlock::check {

void linear_cases(DType dtype, const std::function<void(const Case&)>& visit);
void linear_backward_cases(DType dtype, const std::function<void(const Case&)>& visit);

}  // namespace oarlock::check
