// examples/custom_op/leaky_relu.cc, as PyTorch's extensions are usually written.
#include <torch/extension.h>

#include "leak.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("leaky_relu", forward);
  module.def("leaky_relu_backward", leak);
}
