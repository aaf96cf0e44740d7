// Sparse arrays whose indices nobody has checked, as SciPy or a pickle may hand them over.
#include <string>
#include <vector>

#include "drawing.h"

namespace oarlock::fuzz {
namespace {

AnyArray draw_array(Drawing& draw, const Dims& whole) {
  const int64_t rows = draw.up_to(7) == 7 ? 1 : whole[0];
  const int64_t columns = draw.up_to(7) == 7 ? 1 : whole[1];
  const Dims shape = rows == 1 && draw.ConsumeBool() ? Dims{columns} : Dims{rows, columns};
  const auto storage = static_cast<Storage>(draw.up_to(3));
  if (storage == Storage::kDense) return draw.floats(shape);

  const int64_t entries = draw.up_to(100);
  const int64_t lines = storage == Storage::kCsc ? columns : rows;
  const Tensor offsets = draw.indices({lines + 1 + draw.up_to(255) / 255}, true);
  const Tensor indices = draw.indices({entries}, /*rises=*/draw.ConsumeBool());
  const int64_t values = entries + draw.up_to(255) / 255;
  const bool has_rows = storage == Storage::kRowSparse && shape.size() == 2;
  return {storage, offsets, indices, draw.floats(has_rows ? Dims{values, columns} : Dims{values}),
          shape};
}

void compare_with_reference(const std::string& name, const Arguments& arguments) {
  const auto wanted = unless_refused([&] { return reference().evaluate(name, arguments); });
  const auto got = unless_refused([&] { return registry().evaluate(name, arguments); });
  require(got.has_value() == wanted.has_value(), "the reference refuses the same");
  for (size_t i = 0; got && i < got->size(); ++i) {
    require((*got)[i].nnz() == (*wanted)[i].nnz(), "the reference has as many entries");
    require(are_close((*got)[i].to_dense(), (*wanted)[i].to_dense()), "the reference agrees");
  }
}

void check_products(Drawing& draw) {
  std::string name = draw.PickValueInArray({"matmul", "sampled_matmul", "sum"});
  const AnyArray s = draw_array(draw, {draw.up_to(6), draw.up_to(90)});
  const int64_t rows = s.shape()[0];
  const int64_t columns = s.shape()[s.shape().size() - 1];
  const int64_t width = draw.up_to(40);
  Arguments arguments{{s}, {}};
  if (name == "sum") {
    arguments.attributes = {draw.ConsumeBool() ? Attribute(draw.up_to(4) - 2) : Attribute()};
  } else if (name == "sampled_matmul") {
    arguments.inputs = {s, draw.floats({rows, width}), draw.floats({width, columns})};
  } else if (draw.ConsumeBool()) {
    arguments.inputs = {s, draw.floats({columns, width})};
  } else {
    arguments.inputs = {draw.floats({width, rows}), s};
  }
  compare_with_reference(name, arguments);
  const auto results = unless_refused([&] { return registry().evaluate(name, arguments); });
  if (!results) return;
  arguments.inputs.emplace_back(draw.floats(results->front().shape()));
  compare_with_reference(name + "_backward", arguments);
}

void check_arithmetic(Drawing& draw) {
  std::string name = draw.PickValueInArray({"add", "subtract", "multiply", "divide"});
  const Dims shape{draw.up_to(6), draw.up_to(90)};
  Arguments arguments;
  const bool is_backward = draw.ConsumeBool();
  if (is_backward) name += "_backward";
  for (int operand = 0; operand < (is_backward ? 3 : 2); ++operand) {
    const AnyArray array = draw_array(draw, shape);
    arguments.inputs.emplace_back(array);
    const auto dense = unless_refused([&] { return array.to_dense(); });
    const auto csr = unless_refused([&] { return Csr(array); });
    const auto rows = unless_refused([&] { return RowSparse(array); });
    require(!csr || (dense && are_close(csr->to_dense(), *dense)), "CSR keeps the values");
    require(!rows || (dense && are_close(rows->to_dense(), *dense)), "rows keep the values");
  }
  compare_with_reference(name, arguments);
}

}  // namespace
}  // namespace oarlock::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  oarlock::fuzz::Drawing draw(data, size);
  draw.ConsumeBool() ? oarlock::fuzz::check_products(draw) : oarlock::fuzz::check_arithmetic(draw);
  return 0;
}
