// ops/inverse/second_look/verdict.h on the tuned kernels, which leave few matrices to the wide
// numbers.
#pragma once

#include <optional>

#include "backends/cpu/inverse/blocked.h"
#include "backends/cpu/inverse/singularity.h"
#include "backends/cpu/inverse/structure.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order. No result depends on the number of threads.
class SecondLook {
 public:
  using Matrix = second_look::Matrix;

  SecondLook(int n, int parts, const InverseKernels<double>& kernels, int threads);

  second_look::Verdict run(const Matrix& a, const Matrix& y);

 private:
  /// What only a regular matrix needs.
  struct InDouble {
    InDouble(int n, int parts, const InverseKernels<double>& kernels, int threads);

    /// The identity pads the matrix to a whole vector, and is its own inverse.
    int order;
    Buffer<double> scaled;
    BlockedInverse<double> inverse;
    InverseStructure structure;
  };

  void invert(const Matrix& a, const Matrix& y);
  /// Scales the rows and columns, and runs the kernel for doubles. Returns whether that will do.
  bool invert_in_double(const Matrix& a, const Matrix& y, bool shakes);
  /// The binades between the least and the most that an entry is scaled by.
  [[nodiscard]] int range_of_scales() const;

  const InverseKernels<double>& kernels_;
  second_look::PoolTeam team_;
  int n_;
  int parts_;
  Buffer<second_look::Line> lines_;
  SingularityTest singularity_;
  std::optional<InDouble> in_double_;
  std::optional<Buffer<second_look::Wide>> wides_;
};

}  // namespace oarlock::cpu
