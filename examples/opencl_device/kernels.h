// Each serves all its types, and computes in double. They are written to be read, and not tuned.
#pragma once

#include <oarlock/extension.h>

namespace opencl {

void attention(const oarlock::extension::Call& call);
void inverse(const oarlock::extension::Call& call);
void inverse_ex(const oarlock::extension::Call& call);
void linear(const oarlock::extension::Call& call);
void multiply(const oarlock::extension::Call& call);

}  // namespace opencl
