// Compiled once for each instruction set.
#include "backends/cpu/adding.h"
#include "backends/cpu/attention/softcap.h"
#include "backends/cpu/elementwise/kernels.h"
#include "backends/cpu/gather/operators.h"
#include "backends/cpu/gather/other_types.h"
#include "backends/cpu/gather/pair_scores.h"
#include "backends/cpu/gather/row_softmax.h"
#include "backends/cpu/gather/row_sums.h"
#include "backends/cpu/gather/small_product.h"
#include "backends/cpu/gather/vector_products.h"

OARLOCK_BEGIN_TARGET
namespace {

template <class T>
void cap_scores(double softcap, int64_t count, void* given, void* slopes) {
  const Softcap<T> cap(softcap);
  auto* scores = static_cast<T*>(given);
  for (int64_t place = 0; place < count; place += kLanes<T>) {
    const auto lanes = static_cast<int>(std::min<int64_t>(count - place, kLanes<T>));
    const auto [score, slope] = cap.apply(load_some(scores + place, lanes));
    store(scores + place, score);
    store(static_cast<T*>(slopes) + place, slope);
  }
}

template <class T>
constexpr gather::TypedKernels kOfFloats{add_up<T>,         scatter<T>,   add_up_vector<T>,
                                         scatter_vector<T>, dots<T>,      additive_scores<T>,
                                         additive_terms<T>, softmax<T>,   softmax_backward<T>,
                                         multiply_small<T>, cap_scores<T>};

template <class T>
constexpr gather::TypedKernels kOfOthers{add_up_others<T>, scatter_others<T>, add_up_vector<T>,
                                         scatter_vector<T>, dots_of_others<T>};

const gather::TypedKernels& kernels_of(DType dtype) {
  if (dtype == kFloat32) return kOfFloats<float>;
  if (dtype == kFloat64) return kOfFloats<double>;
  if (dtype == kComplex64) return kOfOthers<PlainComplex<float>>;
  if (dtype == kComplex128) return kOfOthers<PlainComplex<double>>;
  return dtype.bits == 32 ? kOfOthers<uint32_t> : kOfOthers<uint64_t>;
}

template <class Index>
bool widen_indices(const Index* __restrict indices, int64_t count, int64_t limit,
                   int64_t* __restrict to) {
  using Word = std::make_unsigned_t<Index>;
  const auto most =
      static_cast<Word>(std::min<int64_t>(limit - 1, std::numeric_limits<Index>::max()));
  Word outside = 0;
  for (int64_t place = 0; place < count; ++place) {
    const auto index = static_cast<Word>(indices[place]);
    outside |= index | (most - index);
    if (to != nullptr) to[place] = static_cast<Index>(index);
  }
  return static_cast<Index>(outside) >= 0;
}

bool read_indices(oarlock::Strip all, int64_t count, int64_t limit, int64_t* to) {
  return all.dtype == kInt32
             ? widen_indices(reinterpret_cast<const int32_t*>(all.data), count, limit, to)
             : widen_indices(reinterpret_cast<const int64_t*>(all.data), count, limit, to);
}

template <class Half>
void narrow_to(const float* from, int64_t count, Half* to) {
  int64_t place = 0;
  for (; place + kLanes<float> <= count; place += kLanes<float>) {
    store(to + place, load(from + place));
  }
  const auto rest = static_cast<int>(count - place);
  if (rest > 0) store_first(to + place, load_first(from + place, rest), rest);
}

void narrow_floats(const float* from, int64_t count, DType dtype, void* to) {
  dtype == kFloat16 ? narrow_to(from, count, static_cast<Float16*>(to))
                    : narrow_to(from, count, static_cast<BFloat16*>(to));
}

template <class T>
void transpose_as(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
                  int64_t to_stride) {
  const int64_t whole_rows = rows - rows % kLanes<T>;
  const int64_t whole_columns = columns - columns % kLanes<T>;
  for (int64_t column = 0; column < whole_columns; column += kLanes<T>) {
    for (int64_t row = 0; row < whole_rows; row += kLanes<T>) {
      copy_transposed(from + row * from_stride + column, from_stride, to + column * to_stride + row,
                      to_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      std::memcpy(to + column * to_stride + row, from + row * from_stride + column, sizeof(T));
    }
  }
}

void transpose_items(const void* from, int64_t from_stride, int64_t rows, int64_t columns,
                     int item_bytes, void* to, int64_t to_stride) {
  if (item_bytes == sizeof(float)) {
    transpose_as(static_cast<const float*>(from), from_stride, rows, columns,
                 static_cast<float*>(to), to_stride);
  } else {
    transpose_as(static_cast<const double*>(from), from_stride, rows, columns,
                 static_cast<double*>(to), to_stride);
  }
}

}  // namespace
OARLOCK_END_TARGET

namespace oarlock::cpu::OARLOCK_TARGET {

void add_gather_kernels(Backend& backend) {
  using namespace gather;
  static constexpr Kernels kTable{kernels_of, read_indices, narrow_floats, transpose_items};
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64}) {
    add_kernel(backend, "matmul", dtype, [](Call& call) { run_matmul(call, kTable); });
    add_kernel(backend, "sampled_matmul", dtype, [](Call& call) { run_sampled(call, kTable); });
    if (dtype.is_integer()) continue;
    add_kernel(backend, "matmul_backward", dtype,
               [](Call& call) { run_matmul_backward(call, kTable); }, {"da=None", "db=None"});
    add_kernel(backend, "sampled_matmul_backward", dtype,
               [](Call& call) { run_sampled_backward(call, kTable, elementwise_kernels()); },
               {"da=None", "db=None"});
  }
  for (const DType dtype : {kFloat32, kFloat64, kFloat16, kBFloat16}) {
    add_kernel(backend, "edge_attention", dtype, [](Call& call) { run_edges(call, kTable); });
    add_kernel(backend, "edge_attention_backward", dtype,
               [](Call& call) { run_edges_backward(call, kTable); },
               {"dscore_vector=None", "dedge_features=None", "dkey_map=None", "dvalue_map=None",
                "dgains=None"});
    add_kernel(backend, "attention_weights", dtype, [](Call& call) { run_weights(call, kTable); });
    add_kernel(backend, "attention_weights_backward", dtype,
               [](Call& call) { run_weights_backward(call, kTable); },
               {"dbias=None", "drelative_bias=None"});
  }
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
