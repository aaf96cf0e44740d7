// The tables of cases for the sparse products. They are small enough to run under an emulator.
#include <array>

#include "base/message.h"
#include "core/sparse/checks.h"
#include "ops/elementwise/array_maker.h"
#include "ops/products/reference.h"
#include "ops/products/shapes.h"

namespace oarlock::products {
namespace {

using elementwise::ArrayMaker;
using elementwise::ArraySetup;

constexpr std::array kSparseStorages{Storage::kCsr, Storage::kCsc, Storage::kRowSparse};

/// A sparse matrix, and the size of the dense operands that it does not have.
struct Sizes {
  Dims shape;
  int64_t width;
  double density = 0.5;
};

std::vector<Sizes> product_sizes() {
  return {{{5, 7}, 1},
          {{6, 4}, 3},
          {{4, 9}, 8},
          {{7, 5}, 19},
          {{3, 4}, 50},
          {{3, 3}, 64},
          {{2, 3}, 147},
          {{0, 4}, 2},
          {{4, 0}, 2},
          {{3, 4}, 0},
          {{9, 8}, 17, 0.1},
          // A row that is cut, many rows, and enough entries for several lots.
          {{1, 2400}, 1, 0.95},
          {{2, 1300}, 9, 0.95},
          {{700, 7}, 2, 0.9}};
}

/// Layouts, index types and disorder take turns.
ArraySetup varied(Storage storage, const Dims& shape, double density, uint32_t turn) {
  constexpr std::array kLayouts{Layout::kRowMajor, Layout::kPadded, Layout::kTransposed,
                                Layout::kReversed, Layout::kRowMajor};
  return {storage,
          shape,
          density,
          kLayouts[turn % kLayouts.size()],
          turn % 4 == 1 ? kInt64 : kInt32,
          turn % 7 < 2};
}

std::string describe(const ArraySetup& setup) {
  return concat(sparse::storage_name(setup.storage), " ", setup.shape);
}

struct NamedSetup {
  const char* name;
  ArraySetup setup;
};

Case make_case(std::string_view op, DType dtype, uint32_t turn,
               std::initializer_list<NamedSetup> inputs, const Dims& result) {
  Case made{.name = "", .request = Request(op), .exact = dtype.is_integer()};
  ArrayMaker maker(made, dtype, turn);
  for (const auto& [name, setup] : inputs) {
    made.name += concat(made.name.empty() ? "" : " with ", describe(setup));
    made.request.input(name, maker.make(setup));
  }
  if (op.ends_with("_backward")) {
    const auto storage = static_cast<Storage>(result.size() == 2 ? turn / 2 % 4 : 0);
    made.request.input("grad", maker.make(varied(storage, result, 0.8, turn + 2)));
  }
  return made;
}

}  // namespace

void matmul_cases(std::string_view op, DType dtype, const VisitCase& visit) {
  uint32_t turn = 0;
  const auto add = [&](Storage storage, const Dims& shape, double density, const Dims& dense,
                       bool is_first) {
    ++turn;
    ArraySetup a = varied(storage, shape, density, turn);
    ArraySetup b = varied(Storage::kDense, dense, 1, turn / 2);
    if (!is_first) std::swap(a, b);
    visit(make_case(op, dtype, turn, {{"a", a}, {"b", b}}, product_shape(a.shape, b.shape)));
  };
  for (const Storage storage : kSparseStorages) {
    for (const auto& [shape, width, density] : product_sizes()) {
      add(storage, shape, density, {shape[1], width}, true);
      add(storage, shape, density, {width, shape[0]}, false);
    }
    add(storage, {6, 40}, 0.6, {40}, true);
    add(storage, {40, 6}, 0.6, {40}, false);
    if (storage == Storage::kCsc) continue;
    add(storage, {9}, 0.6, {9, 4}, true);
    add(storage, {9}, 0.6, {4, 9}, false);
    add(storage, {9}, 0.6, {9}, false);
  }
}

void sampled_cases(std::string_view op, DType dtype, const VisitCase& visit) {
  uint32_t turn = 0;
  for (const Storage storage : kSparseStorages) {
    for (const auto& [shape, width, density] : product_sizes()) {
      ++turn;
      visit(make_case(op, dtype, turn,
                      {{"s", varied(storage, shape, density, turn)},
                       {"a", varied(Storage::kDense, {shape[0], width}, 1, turn / 2)},
                       {"b", varied(Storage::kDense, {width, shape[1]}, 1, turn / 3)}},
                      shape));
    }
  }
}

void sum_cases(std::string_view op, DType dtype, const VisitCase& visit) {
  uint32_t turn = 0;
  const auto add = [&](Storage storage, const Dims& shape, double density) {
    for (int axis = -1; axis < shape.size(); ++axis) {
      const Dims result =
          axis < 0 ? Dims{} : shape.slice(0, axis) + shape.slice(axis + 1, shape.size());
      ++turn;
      Case made =
          make_case(op, dtype, turn, {{"a", varied(storage, shape, density, turn)}}, result);
      if (axis >= 0) {
        made.name += concat(" along ", axis);
        made.request.attribute("axis", int64_t{turn % 2 == 0 ? axis : axis - shape.size()});
      }
      visit(made);
    }
  };
  for (const Storage storage : kSparseStorages) {
    for (const Dims& shape :
         {Dims{5, 7}, Dims{1, 6}, Dims{1, 1}, Dims{0, 4}, Dims{3, 0}, Dims{2, 1300}}) {
      add(storage, shape, 0.9);
    }
    add(storage, {3, 200}, 0.01);
    if (storage != Storage::kCsc) add(storage, {30}, 0.5);
  }
  add(Storage::kRowSparse, {6, 3, 5}, 0.6);
}

}  // namespace oarlock::products
