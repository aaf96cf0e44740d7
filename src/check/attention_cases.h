#pragma once

#include "check/case.h"

namespace oarlock::check {

void attention_cases(DType dtype, const std::function<void(const Case&)>& visit);
void attention_backward_cases(DType dtype, const std::function<void(const Case&)>& visit);

}  // namespace oarlock::check
