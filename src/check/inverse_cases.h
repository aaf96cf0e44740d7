#pragma once

#include "check/case.h"

namespace oarlock::check {

void inverse_cases(DType dtype, const std::function<void(const Case&)>& visit);
void inverse_ex_cases(DType dtype, const std::function<void(const Case&)>& visit);
void inverse_backward_cases(DType dtype, const std::function<void(const Case&)>& visit);

}  // namespace oarlock::check
