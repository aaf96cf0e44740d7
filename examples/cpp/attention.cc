#include <oarlock/oarlock.h>

#include <cstdio>
#include <vector>

int main() {
  using oarlock::Pattern;
  const std::vector<int> first = {0};
  const Pattern pattern = Pattern::window(1024, 16, 16) | Pattern::global_tokens(1024, first);

  // 8 heads, 1024 tokens, 64 values each. A view reads the caller's memory in place.
  const std::vector<float> data(size_t{8} * 1024 * 64, 0.5F);
  const oarlock::TensorView x(data, {8, 1024, 64});

  const auto [out, lse] = oarlock::sparse_attention(x, x, x, pattern);
  const auto [dq, dk, dv] = oarlock::sparse_attention_backward(x, x, x, x, out, lse, pattern);
  std::printf("out is %s, and starts with %.2f\n", to_string(out.shape()).c_str(),
              out.values<float>()[0]);
}
