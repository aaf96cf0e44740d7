#pragma once

#include "check/case.h"

namespace oarlock::check {

void elementwise_cases(DType dtype, const std::function<void(const Case&)>& visit);
void elementwise_backward_cases(DType dtype, const std::function<void(const Case&)>& visit);

}  // namespace oarlock::check
