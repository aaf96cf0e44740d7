// One call of a library's kernel or rule.
#pragma once

#include <forward_list>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/fixed_list.h"
#include "oarlock/abi.h"
#include "oarlock/operator.h"
#include "plugins/values.h"

namespace oarlock::plugins {

/// The call as the library sees it, with all that it points to.
class AbiCall : public OarlockCall {
 public:
  /// For a kernel.
  AbiCall(const KernelCall& call, DType type, bool takes_strides);
  /// For a rule, which may change `types`.
  AbiCall(const Operator& op, const Arguments& arguments, Device where, CallTypes& types);

  /// Throws the function's error, or else hands over its results.
  void run(OarlockFunction function, void* own_context);

  // The functions of OarlockHost.
  void scratch(OarlockDType type, int64_t count, const OarlockTensor** tensor);
  void make_output(int32_t place, OarlockDType type, int32_t rank, const int64_t* sizes);
  void make_sparse_output(int32_t place, OarlockDType index_type, int64_t entries);
  void plan(int32_t place, int32_t kind, const OarlockPlanner* planner, const void** found);

 private:
  struct Output {
    /// Its place among the results, where a list takes one for each of its tensors.
    size_t first = 0;
    /// What the kernel makes, for an operator that has a rule.
    std::optional<AnyArray> array{};
  };

  AbiCall(const Operator& op, const Arguments& arguments, DType type, Device where, size_t parts);

  void add_input(const Operand& operand, const Input& input);
  void add_outputs();
  /// One that a rule, or the kernel, is still to settle.
  OarlockArgument& add_unmade_output(const Operand& operand, const TensorType& type);
  void add_ruled_output(const Operand& operand, const TensorType& type);
  void add_allocated_output(const Operand& operand, std::span<const MutableTensorView> views);
  void add_attributes();
  void finish();

  OarlockArgument& add_argument(const Operand& operand, int32_t kind, DType type,
                                const Dims& shape);
  /// Parts lie side by side, so an argument gets all of its own before another gets any.
  void add_part(OarlockArgument& argument, const TensorView& view);
  /// The view, or else a copy with the type and strides that the kernel needs.
  void add_staged(OarlockArgument& argument, const Operand& operand, const TensorView& view);
  void add_staged(OarlockArgument& argument, const TensorView& view);
  void add_sparse_parts(OarlockArgument& argument, const AnyArray& array);
  OarlockArgument& output_at(int32_t place);

  const Operator& op_;
  const Arguments& given_;
  Device device_;
  /// One of these two is null.
  const KernelCall* kernel_call_ = nullptr;
  CallTypes* rule_types_ = nullptr;
  /// Empty if the caller gave dense outputs.
  std::span<const TensorType> output_types_;
  bool takes_strides_ = true;

  static constexpr size_t kFew = 8;
  FixedList<OarlockArgument, kFew> arguments_;
  FixedList<TensorView, kFew> views_;
  FixedList<OarlockTensor, kFew> parts_;
  FixedList<OarlockAttribute, kFew> attributes_;
  FixedList<Output, kFew> made_;
  AttributeWriter attribute_writer_;
  Attribute packed_compute_;
  std::vector<Tensor> copies_;
  /// What the kernel writes in place of a caller's output that has gaps, and that output.
  std::vector<std::pair<Tensor, MutableTensorView>> stand_ins_;

  std::mutex scratch_mutex_;
  std::forward_list<std::pair<Elements, OarlockTensor>> scratch_;
};

}  // namespace oarlock::plugins
