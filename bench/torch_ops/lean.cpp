// examples/custom_op/leaky_relu.cc, with as few of PyTorch's headers as will do, and no Python.
#include <torch/library.h>

#include "leak.h"

TORCH_LIBRARY(mine, library) {
  library.def("leaky_relu", forward);
  library.def("leaky_relu_backward", leak);
}
