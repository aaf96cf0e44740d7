#include <cmath>
#include <complex>

#include "fixtures.h"

namespace oarlock::test {
namespace {

class Inverse : public OnEachBackend {};
INSTANTIATE_TEST_SUITE_P(, Inverse, ::testing::ValuesIn(OnEachBackend::names("inverse")),
                         OnEachBackend::name_of);

using Complex = std::complex<float>;

/// A diagonal between two reflections, so that its singular values fall from 1 to 1 / condition.
std::vector<Complex> graded_matrix(int n, double condition, double scale) {
  using Wide = std::complex<double>;
  const auto unit = [n](int index, double turn) {
    return std::polar(1 / std::sqrt(n), turn * index * index);
  };
  std::vector<double> diagonal(n);
  Wide middle = 0;
  for (int k = 0; k < n; ++k) {
    diagonal[k] = scale * std::pow(condition, -(k * 7 % n) / std::max(n - 1.0, 1.0));
    middle += std::conj(unit(k, 1)) * diagonal[k] * unit(k, 2);
  }
  std::vector<Complex> matrix;
  for (int row = 0; row < n; ++row) {
    for (int column = 0; column < n; ++column) {
      const Wide right = std::conj(unit(column, 2));
      matrix.emplace_back((row == column ? diagonal[row] : 0) -
                          2.0 * unit(row, 1) * std::conj(unit(column, 1)) * diagonal[column] -
                          2.0 * diagonal[row] * unit(row, 2) * right +
                          4.0 * unit(row, 1) * middle * right);
    }
  }
  return matrix;
}

/// LAPACK's measure of y as a left inverse of a, from the first column of the residual.
double residual_ratio(const Complex* a, const Complex* y, int n, float rcond) {
  double residual = 0;
  for (int row = 0; row < n; ++row) {
    std::complex<double> sum = row == 0 ? -1 : 0;
    for (int k = 0; k < n; ++k) {
      sum += std::complex<double>(y[row * n + k]) * std::complex<double>(a[ptrdiff_t{k} * n]);
    }
    residual += std::abs(sum);
  }
  return residual * rcond / (n * 0x1p-24);
}

TEST_P(Inverse, ResidualsAreSmallAtAnyConditionAndScale) {
  for (const int n : {2, 3, 9, 30, 101}) {
    for (const auto& [condition, scale] : {std::pair{1e6, 1.0}, {2, 1e-31}, {2, 1e31}}) {
      const std::vector<Complex> a = graded_matrix(n, condition, scale);
      const std::vector<Tensor> results =
          backend_.call("inverse_ex", {{TensorView(a, {n, n})}, {}});
      const float rcond = results[2].values<float>()[0];
      EXPECT_GT(rcond, 0.1 / (n * condition)) << n << ", " << scale;
      EXPECT_LT(residual_ratio(a.data(), results[0].data<Complex>(), n, rcond), 30)
          << n << ", " << scale;
    }
  }
}

TEST_P(Inverse, ARepeatedRowIsSingular) {
  for (const int64_t n : {2, 4, 7, 30, 101}) {
    const Tensor a = random_floats({n, n}, 1);
    std::copy_n(a.data<float>(), n, a.data<float>() + (n - 1) * n);
    EXPECT_EQ(backend_.call("inverse_ex", {{a}, {}})[1].values<int32_t>()[0], n);
    EXPECT_THAT(
        [&] {
          return backend_.call("inverse", {{a}, {}});
        },
        Fails<SingularMatrixError>("inverse: the matrix is singular"));
  }
}

TEST_P(Inverse, ADependentColumnIsFoundAtAnyOrder) {
  for (const int64_t n : {3, 7, 30, 130}) {
    const Tensor a = random_floats({n, n}, 1);
    float* const entries = a.data<float>();
    std::transform(entries, entries + n * n, entries, [](float x) { return std::round(x * 50); });
    EXPECT_EQ(backend_.call("inverse_ex", {{a}, {}})[1].values<int32_t>()[0], 0);
    for (float* row = entries; row < entries + n * n; row += n) {
      row[2 * n / 3] = 3 * row[0] - 7 * row[2 * n / 3 - 1];
    }
    EXPECT_EQ(backend_.call("inverse_ex", {{a}, {}})[1].values<int32_t>()[0], 2 * n / 3 + 1);
  }
}

TEST_P(Inverse, AnOverflowOnTheWayDoesNoHarm) {
  const std::vector<float> a{0x1p-70F, 0x1p70F, 0, 0x1p70F};
  EXPECT_THAT(to_vector<float>(backend_.call("inverse", {{TensorView(a, {2, 2})}, {}})[0]),
              ::testing::ElementsAre(0x1p70F, -0x1p70F, 0, 0x1p-70F));
}

TEST(InverseThreads, GiveTheSameBitsAcrossABatchAndWithinAMatrix) {
  for (const Dims& shape : {Dims{20'001, 3, 3}, Dims{50, 30, 30}, Dims{3, 290, 290}}) {
    const Tensor a = random_floats(shape, 2);
    const auto run = [&](int count) {
      const Threads threads(count);
      const auto [y, info, rcond] = inverse_ex(a);
      return bits_of({y, info, rcond, inverse_backward(a, a)});
    };
    const std::string expected = run(1);
    EXPECT_TRUE(run(2) == expected && run(8) == expected) << to_string(shape);
  }
}

TEST(InverseOutputs, MayNotBeTheInput) {
  const Tensor a = random_floats({3, 3}, 0);
  EXPECT_THAT([&] { inverse_into(a, a); }, Fails<ValueError>("y shares memory with a"));
}

}  // namespace
}  // namespace oarlock::test
