// second_look::zero_pivot_step in vectors, with the linear layer's products doing the bulk of it.
#pragma once

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/memory.h"
#include "ops/inverse/second_look/pool_team.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order.
class SingularityTest {
 public:
  SingularityTest(int n, const InverseKernels<double>& kernels, second_look::PoolTeam team);

  [[nodiscard]] int zero_pivot_step(const second_look::Matrix& a, int slot,
                                    const second_look::Survey& survey) const;

 private:
  void load(const Residues& matrix, const second_look::Matrix& a,
            const second_look::Survey& survey) const;
  void apply_panel(const Residues& matrix, int first) const;
  void add_pivot_rows(const Residues& matrix, int first, int steps, int row, int rows) const;

  const ResidueKernels& kernels_;
  const Multiplier& multiplier_;
  second_look::PoolTeam team_;
  int n_;
  int width_;
  int64_t stride_;
  Buffer<double> entries_;
  /// Each row's multipliers for the steps of a panel.
  Buffer<double> factors_;
  /// For each thread, a row's imaginary parts.
  Buffer<double> imaginary_;
};

}  // namespace oarlock::cpu
