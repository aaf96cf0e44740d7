#include "oarlock/pattern.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "core/pattern/encoding.h"
#include "core/pattern/storage.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"

namespace oarlock::python {
namespace {

using Pair = std::pair<int64_t, int64_t>;
using Array = const TensorView&;

Extent extent(Pair pair) {
  return {pair.first, pair.second};
}

template <class Maker>
void bind_maker(nb::class_<Pattern>& type, const char* name, Maker maker) {
  type.def_static(name, maker, nb::call_guard<ReleasedGil>());
}

void bind_makers(nb::class_<Pattern>& type) {
  bind_maker(type, "from_csr", [](Array offsets, Array columns, Pair shape) {
    return Pattern::from_csr(offsets, columns, extent(shape));
  });
  bind_maker(type, "from_mask", [](Array mask) { return Pattern::from_mask(mask); });
  bind_maker(type, "from_edges", [](Array queries, Array keys, Pair shape) {
    return Pattern::from_edges(queries, keys, extent(shape));
  });
  bind_maker(type, "from_runs", [](Array offsets, Array runs, const std::vector<int64_t>& shape) {
    return Pattern::from_runs(offsets, runs, Dims(shape));
  });
  bind_maker(type, "from_formulas", [](Array words, const std::vector<int64_t>& shape) {
    return decode_formulas(words, Dims(shape));
  });
  bind_maker(type, "full", [](Pair shape) { return Pattern::full(extent(shape)); });
  bind_maker(type, "causal", [](Pair shape, bool is_top_left) {
    return Pattern::causal(extent(shape), is_top_left ? Corner::kTopLeft : Corner::kBottomRight);
  });
  using Axis = std::tuple<int64_t, int64_t, int64_t, int64_t, bool>;
  bind_maker(type, "neighborhood", [](const std::vector<Axis>& given) {
    std::vector<GridAxis> axes;
    axes.reserve(given.size());
    for (const auto& [size, kernel_size, dilation, stride, causal] : given) {
      axes.push_back({size, kernel_size, dilation, stride, causal});
    }
    return Pattern::neighborhood(axes);
  });
  bind_maker(type, "window", [](Pair shape, int64_t left, int64_t right, int64_t dilation) {
    return Pattern::window(extent(shape), left, right, dilation);
  });
  bind_maker(type, "global_tokens", [](Pair shape, Array tokens) {
    return Pattern::global_tokens(extent(shape), tokens);
  });
  bind_maker(type, "blocks",
             [](Array mask, Pair size) { return Pattern::blocks(mask, extent(size)); });
  bind_maker(type, "cropped_blocks", [](Array mask, Pair size, Pair shape) {
    return Pattern::blocks(mask, extent(size), extent(shape));
  });
  bind_maker(type, "documents", [](Array lengths) { return Pattern::documents(lengths); });
  bind_maker(type, "stack", [](const std::vector<Pattern>& all) { return Pattern::stack(all); });
}

}  // namespace

void bind_pattern(nb::module_& module) {
  using Self = const Pattern&;
  module.attr("MAX_LENGTH") = kMaxLength;
  nb::class_<Pattern> type(module, "Pattern");
  bind_makers(type);
  type.def("union", &Pattern::operator|, nb::call_guard<ReleasedGil>());
  type.def("intersection", &Pattern::operator&, nb::call_guard<ReleasedGil>());
  type.def("difference", &Pattern::operator-, nb::call_guard<ReleasedGil>());
  type.def("complement", &Pattern::operator~, nb::call_guard<ReleasedGil>());
  type.def("equals", &Pattern::operator==, nb::call_guard<ReleasedGil>());
  type.def("describe", [](Self self) { return without_gil([&] { return to_string(self); }); });
  type.def("shape",
           [](Self self) { return std::vector(self.shape().begin(), self.shape().end()); });
  type.def("nnz", &Pattern::nnz, nb::call_guard<ReleasedGil>());
  type.def("to_csr", [](Self self) {
    const PatternCsr csr = without_gil([&] { return self.to_csr(); });
    return std::pair(to_numpy(csr.offsets), to_numpy(csr.columns));
  });
  type.def("to_mask",
           [](Self self) { return to_numpy(without_gil([&] { return self.to_mask(); })); });
  type.def("index", [](Self self, Array queries, Array keys) {
    return to_numpy(without_gil([&] { return self.index(queries, keys); }));
  });
  type.def(
      "select", [](Self self, Array queries, Array keys) { return self.select(queries, keys); },
      nb::call_guard<ReleasedGil>());
  type.def("used_keys",
           [](Self self) { return to_numpy(without_gil([&] { return self.used_keys(); })); });
  type.def("density", [](Self self, Pair cells) {
    return to_numpy(without_gil([&] { return self.density(extent(cells)); }));
  });
  type.def("estimate_runs", [](Self self) {
    return without_gil([&] { return PatternStorage::of(self).estimate_runs(); });
  });
  type.def("to_runs", [](Self self) {
    const nb::object owner = nb::find(self);
    const TensorView runs = without_gil([&] { return self.runs(); });
    return std::pair(borrow(self.run_offsets(), owner), borrow(runs, owner));
  });
  type.def("to_formulas", [](Self self) {
    const std::optional<Tensor> words = without_gil([&] { return encode_formulas(self); });
    return words ? std::optional(to_numpy(*words)) : std::nullopt;
  });
}

}  // namespace oarlock::python
