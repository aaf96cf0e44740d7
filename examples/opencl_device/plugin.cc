// A device plug-in for OpenCL 1.2: a driver, and kernels for four of the built-in operators.
#include <oarlock/extension.h>

#include "kernels.h"
#include "runtime.h"

using namespace oarlock::extension;

OARLOCK_EXTENSION(ops) {
  ops.add_driver<opencl::Driver>("opencl", kOpenCl);
  ops.find("sparse_attention").kernel<float, double>(kOpenCl, opencl::attention);
  ops.find("linear").kernel<float, double>(kOpenCl, opencl::linear);
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128}) {
    ops.find("inverse").kernel(kOpenCl, dtype, opencl::inverse);
    ops.find("inverse_ex").kernel(kOpenCl, dtype, opencl::inverse_ex);
  }
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64}) {
    ops.find("multiply").kernel(kOpenCl, dtype, opencl::multiply);
  }
}
