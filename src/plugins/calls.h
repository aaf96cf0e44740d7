// One call of a library's kernel or rule.
#pragma once

#include <forward_list>
#include <mutex>
#include <vector>

#include "base/fixed_list.h"
#include "core/call.h"
#include "oarlock/abi.h"
#include "plugins/values.h"

namespace oarlock::plugins {

/// The call as the library sees it, with all that it points to.
class AbiCall : public OarlockCall {
 public:
  enum class For { kRule, kKernel, kStridedKernel };

  /// With `plans_on_host`, a pattern or a packed weight has parts only while a plan of it is made.
  AbiCall(Call& call, For whom, bool plans_on_host = false);

  /// Throws the function's error.
  void run(OarlockFunction function, void* own_context);

  // The functions of OarlockHost.
  void scratch(OarlockDType type, int64_t count, const OarlockTensor** tensor);
  void make_output(int32_t place, OarlockDType type, int32_t rank, const int64_t* sizes);
  void make_sparse_output(int32_t place, OarlockDType index_type, int64_t entries);
  void plan(int32_t place, int32_t kind, const OarlockPlanner* planner, const void** found);
  void use(const char* opt_in);

 private:
  [[nodiscard]] bool is_rule() const { return whom_ == For::kRule; }
  void add_input(int place);
  void add_output(const Operand& operand);
  OarlockArgument& add_argument(const Operand& operand, int32_t kind, DType type,
                                const Dims& shape);
  /// Parts lie side by side, so an argument gets all of its own before another gets any.
  void add_part(OarlockArgument& argument, const TensorView& view);
  void add_parts(OarlockArgument& argument, const AnyArray& array);
  OarlockArgument& output_at(int32_t place);

  Call& call_;
  For whom_;
  bool plans_on_host_;

  static constexpr size_t kFew = 8;
  FixedList<OarlockArgument, kFew> arguments_;
  FixedList<TensorView, kFew> views_;
  FixedList<OarlockTensor, kFew> parts_;
  FixedList<OarlockAttribute, kFew> attributes_;
  AttributeWriter attribute_writer_;
  std::vector<Tensor> copies_;

  std::mutex scratch_mutex_;
  std::forward_list<std::pair<Elements, OarlockTensor>> scratch_;
};

}  // namespace oarlock::plugins
