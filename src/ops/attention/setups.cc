#include "ops/attention/setups.h"

#include <cmath>

#include "base/arithmetic.h"
#include "core/layout.h"

namespace oarlock::attention {
namespace {

MutableTensorView add_input(Case& made, const Setup& setup, std::string_view name, uint32_t seed,
                            DType dtype, const Dims& shape) {
  Random random(seed);
  const bool is_whole = setup.bias_shift && (name == "q" || name == "k" || name == "bias");
  const MutableTensorView view = made.fill(dtype, shape, setup.layout, [&](int64_t) {
    return is_whole ? std::round(random.value()) : random.value();
  });
  if (setup.spoiled == name) set_value(view, view.size() / 2 + 1, setup.spoiler);
  made.request.input(name, view);
  return view;
}

void add_bias(Case& made, const Setup& setup, DType dtype) {
  const MutableTensorView bias = add_input(made, setup, "bias", 3, dtype,
                                           setup.bias.value() + Dims{setup.pattern.value().nnz()});
  for (int64_t flat = 0; setup.odd_bias && flat < bias.size(); flat += 7) {
    set_value(bias, flat, *setup.odd_bias);
  }
  for (int64_t flat = 0; setup.bias_shift && flat < bias.size() / 2; ++flat) {
    set_value(bias, flat, value_at(bias, flat) + *setup.bias_shift);
  }
}

void add_table(Case& made, const Setup& setup, DType dtype, int64_t queries, int64_t keys) {
  const Table& table = setup.table;
  add_input(made, setup, "relative_bias", 9, table.is_wide && dtype != kFloat64 ? kFloat32 : dtype,
            table.shape);
  if (table.line == 0) return;
  Random random(10);
  const auto position = [&](int64_t index) {
    if (table.line < 0) return std::round(20 * random.value());
    const int64_t lines = index / table.line;
    return static_cast<double>(index + 3 * lines - 1000);
  };
  made.request.input("query_positions", made.fill(kInt64, {queries}, setup.layout, position))
      .input("key_positions", made.fill(kInt32, {keys}, setup.layout, position));
}

void add_indices(Case& made, const Setup& setup) {
  const Choice& choice = setup.choice;
  const auto blocks = static_cast<double>(ceil_div(setup.extent[1], choice.block_size));
  const Dims shape{choice.is_wide ? 1 : setup.batch, choice.lists, setup.extent[0], choice.entries};
  Random random(6);
  const auto draw = [&](int64_t) {
    const double block = std::floor(random.fraction() * blocks);
    const double padding = choice.is_wide ? -0x1p32 + block : -1;
    return random.fraction() < 0.1 || blocks == 0 ? padding : block;
  };
  made.request
      .input("indices", made.fill(choice.is_wide ? kInt64 : kInt32, shape, setup.layout, draw))
      .attribute("block_size", choice.block_size)
      .attribute("causal", choice.causal);
}

bool has_values(std::string_view op) {
  return !op.starts_with("attention_weights");
}

/// With the forward call's arguments.
Case make_case(std::string_view op, const Setup& setup, DType dtype) {
  const int64_t queries = setup.pattern ? setup.pattern->num_queries() : setup.extent[0];
  const int64_t keys = setup.pattern ? setup.pattern->num_keys() : setup.extent[1];
  Case made{.name = setup.name, .request = Request(op), .condition = setup.score_size};
  const char* narrow_type = dtype == kFloat16 ? "float16" : "bfloat16";
  made.request.attribute("compute", setup.rounds ? narrow_type : "float");
  // One epsilon of that type for the weights, and as much again for inputs that are rounded too.
  if (setup.rounds)
    made.condition = dtype == kFloat16 ? 0x1p9 : dtype == kBFloat16 ? 0x1p12 : 0x1p13;
  add_input(made, setup, "q", 0, dtype, {setup.batch, setup.heads, queries, setup.head_size});
  const Dims keys_of_heads{setup.batch, setup.kv_heads, keys};
  std::vector hideable{
      add_input(made, setup, "k", 1, dtype, keys_of_heads + Dims{setup.head_size})};
  made.request.attribute("scale", setup.scale).attribute("softcap", setup.softcap);
  if (has_values(op)) {
    hideable.push_back(
        add_input(made, setup, "v", 2, dtype, keys_of_heads + Dims{setup.value_size}));
    made.request.attribute("dropout", setup.dropout).attribute("seed", int64_t{1} << 40);
  }
  if (setup.bias) {
    add_bias(made, setup, dtype);
  } else if (setup.dropout > 0 && has_values(op)) {
    made.request.input("seed_array", made.fill(kInt32, {}, {}, [](int64_t) { return -5; }));
  }
  if (setup.table.shape.size() > 0) add_table(made, setup, dtype, queries, keys);
  if (setup.pattern) made.request.input("pattern", *setup.pattern);
  if (op.starts_with("selected")) add_indices(made, setup);
  add_key_range(made, setup.ranges, {setup.batch, queries, keys}, setup.layout);
  hide_keys(made, setup.hidden, hideable);
  return made;
}

}  // namespace

void add_key_range(Case& made, Ranges ranges, const Dims& shape, Layout layout) {
  if (ranges == Ranges::kNone) return;
  const auto keys = static_cast<double>(shape[2]);
  const auto window = [&](int64_t flat) {
    const int64_t end = shape[2] - shape[1] + flat / 2 + 1;
    return static_cast<double>(flat % 2 == 0 ? end - shape[2] / 3 : end);
  };
  Random random(7);
  const auto any = [&](int64_t flat) {
    const double side = flat % 2 == 0 ? -1 : 1;
    if (random.fraction() < 0.1) return side * 0x1p40;
    return std::round((random.fraction() + side / 4) * keys);
  };
  made.request.input("key_range", ranges == Ranges::kWindow
                                      ? made.fill(kInt32, {shape[1], 2}, layout, window)
                                      : made.fill(kInt64, {shape[0], shape[1], 2}, layout, any));
}

void hide_keys(Case& made, double share, std::span<const MutableTensorView> hideable) {
  if (share == 0) return;
  const Dims& shape = hideable[0].shape();
  const Tensor mask(kBool, {shape[0], shape[2]});
  Random random(4);
  for (int64_t key = 0; key < mask.size(); ++key) {
    const bool keeps = random.fraction() >= share;
    mask.data<bool>()[key] = keeps;
    // In each item's first head.
    const int64_t row = key / shape[2] * shape[1] * shape[2] + key % shape[2];
    for (const MutableTensorView& rows : hideable) {
      if (!keeps) set_value(rows, row * rows.shape()[3], std::numeric_limits<double>::quiet_NaN());
    }
  }
  made.request.input("key_mask", made.memory.emplace_back(mask));
}

void visit_setups(std::string_view op, DType dtype, std::span<const Setup> setups,
                  const VisitCase& visit) {
  const Registry reference = registry().only("reference");
  const std::string_view forward_op = op.substr(0, op.find("_backward"));
  for (const Setup& setup : setups) {
    Case made = make_case(op, setup, dtype);
    if (op != forward_op && !has_values(op)) {
      add_input(made, setup, "grad", 5, dtype,
                {setup.batch, setup.heads, setup.pattern.value().nnz()});
    } else if (op != forward_op) {
      const Case forward = make_case(forward_op, setup, dtype);
      const std::vector<Tensor> results = reference.call(forward_op, forward.request.arguments);
      const Tensor out = made.memory.emplace_back(results[0]);
      const Tensor lse = made.memory.emplace_back(results[1]);
      made.request.input("out", out).input("lse", lse);
      add_input(made, setup, "grad", 5, dtype, out.shape());
      if (setup.has_grad_lse) add_input(made, setup, "grad_lse", 8, lse.dtype(), lse.shape());
    }
    visit(made);
  }
}

}  // namespace oarlock::attention
