// The table of cases for attention. They are small enough to run under an emulator.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "base/message.h"
#include "core/floats.h"
#include "ops/attention/reference.h"
#include "ops/attention/setups.h"
#include "ops/attention/weights_problem.h"

namespace oarlock::attention {
namespace {

Pattern random_pattern(const Dims& shape, double density) {
  Random random(1);
  const Tensor mask(kBool, shape);
  for (bool& flag : mask.values<bool>()) {
    flag = random.fraction() < density;
  }
  return Pattern::from_mask(mask);
}

/// A pattern in which most rows use both the panel path and the row path.
Pattern mixed(int64_t length) {
  return Pattern::window(length, 9, 2) | random_pattern({length, length}, 0.05);
}

void add_head_sizes(std::vector<Setup>& table) {
  for (const int64_t size : {0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 129, 144}) {
    table.push_back({.name = concat("panels, D = ", size),
                     .pattern = Pattern::causal(35),
                     .head_size = size,
                     .value_size = size});
    table.push_back({.name = concat("rows, D = ", size),
                     .pattern = random_pattern({9, 50}, 0.1),
                     .head_size = size,
                     .value_size = size});
    table.push_back({.name = concat("sibling rows, D = ", size),
                     .pattern = Pattern::causal({1, 11}),
                     .heads = 2 + size % 3,
                     .head_size = size,
                     .value_size = size});
  }
}

void add_lengths(std::vector<Setup>& table) {
  for (const int64_t length : {0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 129}) {
    table.push_back({.name = concat("causal, L = ", length), .pattern = Pattern::causal(length)});
  }
  for (const int64_t keys : {0, 95, 96, 97, 127, 128, 129, 193}) {
    table.push_back({.name = concat("20 queries, Lk = ", keys),
                     .pattern = Pattern::window({20, keys}, keys, keys),
                     .head_size = 4});
    table.push_back(
        {.name = concat("one query, Lk = ", keys), .pattern = Pattern::causal({1, keys})});
  }
  table.push_back({.name = "no queries", .pattern = Pattern::causal({0, 5})});
  table.push_back({.name = "no batch", .pattern = Pattern::causal(5), .batch = 0});
  table.push_back({.name = "no heads", .pattern = Pattern::causal(5), .heads = 0});
  table.push_back({.name = "Dv < D", .pattern = mixed(70), .head_size = 40, .value_size = 3});
  table.push_back({.name = "Dv > D", .pattern = mixed(70), .head_size = 3, .value_size = 40});
}

void add_patterns(std::vector<Setup>& table) {
  const std::array tokens{0, 77};
  const std::array lengths{5, 0, 40, 1, 24};
  const std::vector<Setup> more = {
      {.name = "window, L = 1025",
       .pattern = Pattern::window(1025, 20),
       .head_size = 4,
       .value_size = 4},
      {.name = "dilated window", .pattern = Pattern::window(200, 12, 3, 3)},
      {.name = "global tokens",
       .pattern = Pattern::window(300, 4, 4) | Pattern::global_tokens(300, tokens)},
      {.name = "documents", .pattern = Pattern::documents(lengths)},
      {.name = "blocks",
       .pattern = Pattern::blocks(random_pattern({12, 12}, 0.3).to_mask(), 8, 90)},
      {.name = "half of all pairs", .pattern = random_pattern({50, 110}, 0.5)},
      {.name = "scattered, with much reuse",
       .pattern = random_pattern({400, 60}, 0.04),
       .heads = 2,
       .kv_heads = 2},
      {.name = "more queries than keys", .pattern = Pattern::causal({70, 30})},
      {.name = "one query, a long cache", .pattern = Pattern::causal({1, 2500})},
      {.name = "a few queries, a long cache",
       .pattern = Pattern::causal({6, 2500}),
       .head_size = 2,
       .value_size = 2},
      {.name = "grouped heads", .pattern = mixed(45), .batch = 2, .heads = 6, .kv_heads = 2},
      {.name = "grouped heads, one query", .pattern = Pattern::causal({1, 900}), .heads = 3},
      {.name = "sibling rows that end apart, with every option",
       .pattern = Pattern::causal({3, 300}),
       .hidden = 0.1,
       .bias = Dims{},
       .softcap = 2,
       .dropout = 0.3},
      {.name = "small blocks",
       .pattern = Pattern::blocks(random_pattern({12, 90}, 0.1).to_mask(), 2)},
      {.name = "chosen keys of a long cache",
       .pattern = random_pattern({1, 4000}, 0.3),
       .heads = 2},
      {.name = "chosen blocks of a long cache",
       .pattern = Pattern::blocks(random_pattern({1, 400}, 0.5).to_mask(), {1, 8}),
       .heads = 2,
       .head_size = 2,
       .value_size = 2},
      {.name = "chosen keys, many heads",
       .pattern = random_pattern({1, 3000}, 0.4),
       .heads = 6,
       .head_size = 2,
       .value_size = 2},
      {.name = "a pattern per head",
       .pattern = random_pattern({3, 3, 35, 35}, 0.3),
       .batch = 3,
       .heads = 3,
       .kv_heads = 3,
       .head_size = 15,
       .value_size = 15},
      {.name = "a pattern per grouped head",
       .pattern = random_pattern({4, 35, 35}, 0.3),
       .heads = 4,
       .kv_heads = 2},
      {.name = "a pattern per key head",
       .pattern = random_pattern({2, 2, 35, 35}, 0.3),
       .batch = 2,
       .heads = 4,
       .kv_heads = 2,
       .bias = Dims{4}},
      {.name = "a pattern per key head, one query",
       .pattern = random_pattern({2, 1, 300}, 0.5),
       .batch = 2,
       .heads = 6,
       .kv_heads = 2},
      {.name = "a pattern per batch item",
       .pattern = random_pattern({2, 1, 35, 35}, 0.3),
       .batch = 2,
       .heads = 2},
  };
  table.insert(table.end(), more.begin(), more.end());
}

void add_layouts(std::vector<Setup>& table) {
  const std::array<std::pair<const char*, Layout>, 5> layouts{
      {{"padded", Layout::kPadded},
       {"interleaved", Layout::kInterleaved},
       {"transposed", Layout::kTransposed},
       {"reversed", Layout::kReversed},
       {"repeated", Layout::kRepeated}}};
  for (const auto& [name, layout] : layouts) {
    for (const Pattern& pattern : {Pattern::causal({130, 20}) | Pattern::window({130, 20}, 0, 130),
                                   mixed(40), Pattern::causal({1, 50})}) {
      table.push_back({.name = concat(name, ", ", pattern.shape()),
                       .pattern = pattern,
                       .batch = 2,
                       .heads = 2,
                       .kv_heads = 2,
                       .head_size = 9,
                       .value_size = 5,
                       .layout = layout,
                       .has_grad_lse = true});
    }
    table.push_back({.name = concat(name, ", grouped heads with few queries"),
                     .pattern = Pattern::causal({layout == Layout::kPadded ? 1 : 3, 20}),
                     .batch = 2,
                     .heads = 4,
                     .kv_heads = 2,
                     .layout = layout});
  }
}

void add_values(std::vector<Setup>& table) {
  const Pattern pattern = mixed(70);
  for (const double scale : {0.0, -0.5}) {
    table.push_back({.name = concat("scale ", scale), .pattern = pattern, .scale = scale});
  }
  table.push_back(
      {.name = "scores near 10000", .pattern = pattern, .scale = 1000, .score_size = 1e4});
  for (const double hidden : {0.3, 0.9, 1.0}) {
    table.push_back({.name = concat("key_mask hides ", hidden),
                     .pattern = pattern,
                     .batch = 2,
                     .hidden = hidden});
  }
  table.push_back({.name = "grad_lse, and rows with no key",
                   .pattern = pattern,
                   .scale = 0.25,
                   .hidden = 0.9,
                   .has_grad_lse = true});
  table.push_back(
      {.name = "key_mask, a long cache", .pattern = Pattern::causal({1, 2500}), .hidden = 0.5});
  for (const char* input : {"q", "k", "v", "grad"}) {
    table.push_back({.name = concat("NaN in ", input), .pattern = pattern, .spoiled = input});
  }
  table.push_back({.name = "infinity in v",
                   .pattern = pattern,
                   .spoiled = "v",
                   .spoiler = std::numeric_limits<double>::infinity()});
}

void add_adjustments(std::vector<Setup>& table) {
  const std::array tokens{0, 77};
  const std::vector<Setup> walks = {
      {.name = "mixed", .pattern = mixed(45), .batch = 2, .heads = 4, .kv_heads = 2},
      {.name = "a long row", .pattern = Pattern::causal({34, 210}), .head_size = 4},
      {.name = "dilated", .pattern = Pattern::window(120, 12, 3, 3) | Pattern::window(120, 1)},
      {.name = "global tokens",
       .pattern = Pattern::window(150, 4, 4) | Pattern::global_tokens(150, tokens)},
      {.name = "a pattern per head",
       .pattern = random_pattern({2, 2, 35, 35}, 0.4),
       .batch = 2,
       .heads = 2},
      {.name = "chosen keys", .pattern = random_pattern({1, 3000}, 0.4), .heads = 2},
      {.name = "key_mask", .pattern = mixed(45), .batch = 2, .hidden = 0.4},
      {.name = "reversed", .pattern = mixed(40), .heads = 2, .layout = Layout::kReversed},
      {.name = "wide heads", .pattern = Pattern::causal(18), .head_size = 100, .value_size = 70},
      {.name = "very wide heads", .pattern = Pattern::causal(3), .head_size = 260},
      {.name = "NaN in k", .pattern = mixed(40), .spoiled = "k"},
      {.name = "no pairs", .pattern = Pattern::causal({3, 0})},
      {.name = "no batch", .pattern = Pattern::causal(3), .batch = 0},
  };
  for (Setup setup : walks) {
    setup.name = "bias, softcap and dropout, " + setup.name;
    setup.bias = setup.batch > 0 ? Dims{setup.batch, setup.heads} : Dims{};
    setup.softcap = 2;
    setup.dropout = 0.25;
    table.push_back(setup);
  }
  const Pattern pattern = mixed(36);
  for (const Dims& leading : {Dims{}, Dims{4}, Dims{2, 1}}) {
    table.push_back({.name = concat("a bias that starts with ", leading),
                     .pattern = pattern,
                     .batch = 2,
                     .heads = 4,
                     .kv_heads = 2,
                     .has_grad_lse = true,
                     .bias = leading});
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::vector<Setup> values = {
      {.name = "a bias alone, at scale 0", .pattern = pattern, .scale = 0, .bias = Dims{}},
      {.name = "a bias of -inf", .pattern = pattern, .bias = Dims{}, .odd_bias = -kInfinity},
      {.name = "softcap 50", .pattern = pattern, .softcap = 50},
      {.name = "softcap 0.01", .pattern = pattern, .softcap = 0.01},
      {.name = "softcap, and infinity in k",
       .pattern = pattern,
       .spoiled = "k",
       .spoiler = kInfinity,
       .softcap = 3},
      {.name = "dropout 0.9", .pattern = pattern, .dropout = 0.9},
      {.name = "dropout 1", .pattern = pattern, .dropout = 1},
  };
  table.insert(table.end(), values.begin(), values.end());
}

/// Rows whose lse is too large to hold their total, beside rows of the usual size.
void add_coarse_rows(std::vector<Setup>& table) {
  // The first keeps the rest of a score, and the second swallows it even in double.
  for (const double shift : {0x1p15, -0x1p100}) {
    for (Setup setup : std::vector<Setup>{
             {.name = "causal", .pattern = Pattern::causal(35)},
             {.name = "every option",
             .pattern = mixed(40),
             .heads = 3,
             .hidden = 0.2,
             .has_grad_lse = true,
             .dropout = 0.25},
             // Its few weights repeat, so the reference's own roundings do not cancel.
             {.name = "a long cache",
             .pattern = Pattern::causal({3, 1500}),
             .heads = 2,
             .score_size = 4}}) {
      setup.name = concat("a bias of ", shift, ", ", setup.name);
      setup.head_size = 3;
      setup.scale = 1;
      setup.bias = Dims{setup.heads};
      setup.bias_shift = shift;
      table.push_back(setup);
    }
  }
}

/// A few draft tokens against a long cache, with and without 16-bit products.
void add_thin(std::vector<Setup>& table) {
  // Only the first three queries see the middle key.
  const Pattern sliding = Pattern::window({6, 301}, 147);
  for (Setup setup : std::vector<Setup>{
           {.name = "whole vectors",
   .pattern = Pattern::causal({2, 147}),
   .heads = 3,
   .head_size = 32,
   .value_size = 32},
           {.name = "ragged",
           .pattern = Pattern::causal({5, 125}),
           .head_size = 37,
           .value_size = 51},
           {.name = "18 rows", .pattern = Pattern::causal({3, 435}), .heads = 6, .value_size = 1},
           {.name = "transposed", .pattern = sliding, .layout = Layout::kTransposed},
           {.name = "NaN in v", .pattern = sliding, .spoiled = "v"},
           {.name = "every option",
           .pattern = sliding,
           .hidden = 0.2,
           .bias = Dims{},
           .softcap = 2,
           .dropout = 0.25}}) {
    setup.head_size = std::max<int64_t>(setup.head_size, 24);
    setup.name = "few queries, " + setup.name;
    table.push_back(setup);
    setup.name = "16-bit products, " + setup.name;
    setup.rounds = true;
    table.push_back(setup);
  }
}

void add_rounded(std::vector<Setup>& table) {
  for (Setup setup : std::vector<Setup>{
           {.name = "causal", .pattern = Pattern::causal(140), .head_size = 16},
           {.name = "grouped heads, one query", .pattern = Pattern::causal({1, 300}), .heads = 4},
           {.name = "wide heads", .pattern = Pattern::causal(9), .head_size = 72},
           {.name = "very wide heads", .pattern = Pattern::causal(9), .value_size = 136},
           {.name = "NaN in v", .pattern = mixed(40), .spoiled = "v"},
           {.name = "every option",
           .pattern = mixed(40),
           .heads = 2,
           .hidden = 0.2,
           .bias = Dims{},
           .softcap = 2,
           .dropout = 0.25}}) {
    setup.name = "16-bit products, " + setup.name;
    setup.rounds = true;
    table.push_back(setup);
  }
}

void add_ranges(std::vector<Setup>& table) {
  using enum Ranges;
  const std::vector<Setup> more = {
      {.name = "all pairs", .extent = {35, 20}, .heads = 2},
      {.name = "all pairs of no keys", .extent = {3, 0}},
      {.name = "key_range, a window", .extent = {70, 70}, .heads = 2, .ranges = kWindow},
      {.name = "key_range, one query", .extent = {1, 300}, .heads = 3, .ranges = kWindow},
      {.name = "key_range, for each item",
       .extent = {37, 45},
       .batch = 2,
       .heads = 2,
       .kv_heads = 2,
       .layout = Layout::kReversed,
       .hidden = 0.2,
       .ranges = kAny},
      {.name = "key_range, NaN in v", .extent = {40, 40}, .spoiled = "v", .ranges = kWindow},
      {.name = "key_range, large scores",
       .extent = {20, 40},
       .scale = 1000,
       .score_size = 1e4,
       .ranges = kAny},
      {.name = "key_range, a dilated pattern",
       .pattern = Pattern::window(90, 12, 3, 3),
       .ranges = kAny},
      {.name = "key_range, a pattern per key head and every option",
       .pattern = random_pattern({2, 35, 35}, 0.5),
       .batch = 2,
       .heads = 4,
       .kv_heads = 2,
       .hidden = 0.1,
       .bias = Dims{4},
       .softcap = 2,
       .dropout = 0.25,
       .ranges = kAny},
  };
  table.insert(table.end(), more.begin(), more.end());
}

void add_tables(std::vector<Setup>& table, DType dtype) {
  const std::vector<Setup> more = {
      {.name = "causal",
       .pattern = Pattern::causal(70),
       .heads = 2,
       .kv_heads = 2,
       .table = {{2, 139}, true}},
      {.name = "clipped, and shared by grouped heads",
       .extent = {37, 50},
       .batch = 2,
       .heads = 3,
       .table = {{9}}},
      {.name = "of one entry", .pattern = Pattern::causal(20), .score_size = 4, .table = {{1}}},
      {.name = "an image",
       .pattern = Pattern::neighborhood({{12, 5}, {13, 4}}),
       .heads = 2,
       .table = {{2, 121}, false, 13}},
      {.name = "a dilated video",
       .pattern = Pattern::neighborhood({{4, 2, 1, 1, true}, {6, 3, 2}, {9, 3, 2, 2}}),
       .head_size = 4,
       .value_size = 4,
       .table = {{301}, true, 9}},
      {.name = "any positions, and every option",
       .pattern = mixed(45),
       .batch = 2,
       .heads = 4,
       .kv_heads = 2,
       .layout = Layout::kReversed,
       .hidden = 0.2,
       .bias = Dims{},
       .softcap = 2,
       .dropout = 0.25,
       .ranges = Ranges::kWindow,
       .table = {{4, 31}, false, -1}},
      {.name = "one query",
       .pattern = Pattern::causal({1, 700}),
       .heads = 4,
       .table = {{4, 1001}, true}},
      {.name = "a pattern per head",
       .pattern = random_pattern({2, 35, 35}, 0.3),
       .heads = 2,
       .table = {{2, 21}}},
      {.name = "NaN in k", .pattern = Pattern::window(40, 3), .spoiled = "k", .table = {{21}}},
      {.name = "NaN in an entry that no pair has",
       .pattern = Pattern::causal(21),
       .spoiled = "relative_bias",
       .table = {{11}}},
      {.name = "no keys", .extent = {3, 0}, .table = {{3}}},
      {.name = "no queries", .extent = {0, 3}, .table = {{3}}},
      {.name = "16-bit products",
       .pattern = Pattern::causal(50),
       .head_size = 32,
       .rounds = dtype != kFloat64,
       .table = {{41}, true}},
  };
  for (Setup setup : more) {
    setup.name = "relative_bias, " + setup.name;
    table.push_back(setup);
  }
}

std::vector<Setup> setups(DType dtype) {
  std::vector<Setup> table;
  add_head_sizes(table);
  std::vector<Setup> plans;
  add_lengths(plans);
  add_patterns(plans);
  // The 16-bit types walk the same plans as float32, so they share these cases out.
  for (size_t place = dtype == kBFloat16 ? 1 : 0; place < plans.size();
       place += is_half(dtype) ? 2 : 1) {
    table.push_back(plans[place]);
  }
  add_layouts(table);
  add_values(table);
  add_adjustments(table);
  add_coarse_rows(table);
  add_ranges(table);
  add_tables(table, dtype);
  if (dtype != kFloat64) {
    add_thin(table);
    add_rounded(table);
  }
  return table;
}

}  // namespace

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  visit_setups(op, dtype, setups(dtype), visit);
}

void weights_cases(std::string_view op, DType dtype, const VisitCase& visit) {
  std::vector<Setup> table = setups(dtype);
  // Most of those differ in their plans, which this operator has none of.
  size_t turn = 0;
  size_t rounding = 0;
  std::erase_if(table, [&](const Setup& setup) {
    const bool is_kept = ++turn % (is_half(dtype) ? 8 : 4) == 0 ||
                         (setup.rounds && setup.pattern && ++rounding == 1) ||
                         (dtype == kFloat32 && (setup.bias || !setup.spoiled.empty() ||
                                                setup.table.shape.size() > 0 || setup.hidden > 0));
    // A shift of all the scores moves no weight, so the whole gradient would be rounding errors.
    const Dims& table = setup.table.shape;
    const bool cancels =
        op.ends_with("_backward") && table.size() > 0 && table[table.size() - 1] == 1;
    return !setup.pattern || !is_kept || cancels;
  });
  visit_setups(op, dtype, table, visit);
}

}  // namespace oarlock::attention
