// A call that lacks only its arrays' memory, for a compiled program to make without Python.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "oarlock/abi.h"
#include "python/arguments.h"

namespace oarlock::python {

/// Where a program runs. jax_shim.cc declares the same.
struct ProgramPlace {
  OarlockDevice device;
  void* stream;
  /// Null on the CPU. It gives memory for the length of the call, or else null.
  void* (*allocate)(void* context, int64_t bytes);
  void* context;
};

/// Programs name it by a token, so one from another process gets an error and no dangling pointer.
class PreparedCall {
 public:
  /// The program holds each output in its type of `output_dtypes`, which may be a narrower one.
  PreparedCall(BoundOperator bound, const Arguments& outlines,
               const std::vector<DType>& output_dtypes, uint64_t token);
  PreparedCall(const PreparedCall&) = delete;
  PreparedCall& operator=(const PreparedCall&) = delete;
  ~PreparedCall();

  /// A program adds 1 when it is compiled, and -1 after its last run. The token holds good, and its
  /// patterns live, while this object or any such program does.
  static void count_holders(uint64_t token, int32_t change) noexcept;

  /// Takes row-major arrays, in the order of the definition. It returns null, or else an error's
  /// text, which lasts until this thread's next call.
  static const char* run(uint64_t token, void* const* inputs, void* const* outputs,
                         const ProgramPlace* place) noexcept;

 private:
  uint64_t token_;
};

}  // namespace oarlock::python
