// Runs the operator of examples/custom_op, from the library whose path it is given.
#include <oarlock/oarlock.h>

#include <iostream>
#include <vector>

int main(int count, char** paths) {
  if (count != 2) {
    std::cerr << "usage: extension LIBRARY\n";
    return 2;
  }
  const oarlock::Registry& ops = oarlock::load_library(paths[1]);
  const std::vector<float> x{-2, 4};
  const oarlock::Tensor y = ops.call("leaky_relu", {.inputs = {x}, .attributes = {0.25}})[0];
  std::cout << y.values<float>()[0] << ' ' << y.values<float>()[1] << '\n';
}
