// negate(x), from abi.h alone. It calls nothing, so it links even where there is no C library.
#include <oarlock/abi.h>

static OarlockError* negate(const OarlockCall* call) {
  const OarlockTensor* x = call->inputs[0].parts;
  const int32_t* from = (const int32_t*)x->data;
  int32_t* to = (int32_t*)call->outputs[0].parts->data;
  for (int64_t i = 0; i < x->shape[0]; ++i) {
    if (from[i] == INT32_MIN) return call->host->error(OARLOCK_VALUE_ERROR, "x is too small");
    to[i] = -from[i];
  }
  return NULL;
}

uint32_t oarlock_abi_version(void) {
  return OARLOCK_ABI_VERSION;
}

OarlockError* oarlock_define(const OarlockHost* host, OarlockLibrary* library) {
  static const OarlockOperand x = {.size = sizeof(x), .name = "x", .shape = "N"};
  static const OarlockOperand y = {.size = sizeof(y), .name = "y", .like = "x"};
  static const OarlockKernel kernel = {.size = sizeof(kernel),
                                       .device_type = OARLOCK_CPU,
                                       .dtype = {OARLOCK_INT, 32, 1},
                                       .run = negate};
  host->add_operator(library, "negate", "Minus x.");
  host->add_input(library, "negate", &x);
  host->add_output(library, "negate", &y);
  host->add_kernel(library, "negate", &kernel);
  return NULL;
}
