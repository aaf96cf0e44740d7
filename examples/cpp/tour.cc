// A tour of the public interface. It exits with 1 if an answer is not the one that it expects.
#include <oarlock/oarlock.h>

#include <array>
#include <cmath>
#include <complex>
#include <iostream>
#include <vector>

namespace {

using namespace oarlock;

int failures = 0;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::cout << "wrong: " << what << '\n';
  ++failures;
}

template <class Kind, class Call>
void expect_error(const Call& call, const char* what) {
  try {
    call();
    expect(false, what);
  } catch (const Kind& error) {
    std::cout << error.what() << '\n';
  }
}

void tensors() {
  std::vector<float> data(6);
  const MutableTensorView matrix(data, {2, 3});
  const TensorView transposed = matrix.with_layout({3, 2}, {1, 3});
  matrix.data<float>()[1] = 5;
  expect(transposed.data<float>()[transposed.strides()[0]] == 5, "views share memory");
  expect(matrix.handle() == matrix.bytes() && matrix.byte_offset() == 0,
         "the handle is an address");
  expect(matrix.rank() == 2 && matrix.size() == element_count(matrix.shape()), "rank and size");
  expect(matrix.dtype() == dtype_of<float>() && !matrix.dtype().is_integer(), "the type");

  Dims shape = matrix.shape().slice(0, 1);
  shape.push_back(4);
  expect(*shape.begin() == 2 && shape.end() - shape.begin() == shape.size(), "Dims is a range");
  const Tensor owned(kInt32, shape);
  expect(owned.values<int32_t>().size() == 8 && owned.strides() == row_major_strides(shape),
         "Tensor");
  std::cout << to_string(owned.dtype()) << to_string(shape) << " on " << to_string(owned.device())
            << '\n';

  expect_error<TypeError>([&] { return owned.data<float>(); }, "a wrong type is refused");
  expect_error<MemoryError>([] { return Tensor(kFloat64, {kMaxLength, kMaxLength}); }, "too much");
}

void patterns() {
  const Pattern causal = Pattern::causal(3);
  const auto [offsets, columns] = causal.to_csr();
  const std::array queries{0, 1, 1, 2, 2, 2};
  const std::array three{3};
  expect(Pattern::from_csr(offsets, columns, 3) == causal, "from_csr");
  expect(Pattern::from_edges(queries, columns, 3) == causal, "from_edges");
  expect(Pattern::from_mask(causal.to_mask()) == causal, "from_mask");
  expect(Pattern::from_runs(causal.run_offsets(), causal.runs(), causal.shape()) == causal,
         "from_runs");
  expect((Pattern::window(3, 2, 2) & causal) == causal, "window");
  expect((Pattern::global_tokens(3, queries) | causal) == Pattern::documents(three), "documents");
  expect(Pattern::blocks(causal.to_mask(), 2).num_queries() == 6, "blocks");
  expect(Pattern::blocks(causal.to_mask(), 2, {6, 5}).num_keys() == 5, "blocks, cut short");
  expect(Pattern::stack(std::array{causal, causal}).num_heads() == 2, "stack");
  expect(Pattern::from_rule([](int64_t i, int64_t j) { return j <= i; }, 3) == causal, "from_rule");
  expect(Pattern::full(3) - causal == ~causal, "full, difference and complement");
  expect(Pattern::causal({3, 5}, Corner::kTopLeft).nnz() == 6, "causal, from the top left");
  const Pattern image = Pattern::neighborhood(
      {{.size = 8, .kernel_size = 3}, {.size = 6, .kernel_size = 3, .dilation = 2}});
  expect(image.nnz() == int64_t{48} * 9, "neighborhood");
  expect(causal.nnz() == 6 && causal.row(0, 2)[0].last() == 2, "rows");
  expect(causal.index(queries, columns).values<int64_t>()[5] == 5, "index");
  const std::array ends{0, 2};
  expect(causal.select(ends, ends).nnz() == 3, "select");
  expect(causal.used_keys().size() == 3, "used_keys");
  expect(causal.density(3).values<float>()[1] == 0, "density");
  std::cout << to_string(causal) << '\n';
  expect_error<ValueError>([] { return Pattern::window(3, -1); }, "a wrong value is refused");
}

void attention() {
  const std::vector<double> zeros(2);
  const std::vector<double> values{2, 4};
  const TensorView q(zeros, {2, 1});
  const TensorView v(values, {2, 1});
  const Pattern pattern = Pattern::causal(2);
  const auto [out, lse] = sparse_attention(q, q, v, pattern);
  const auto [dq, dk, dv] = sparse_attention_backward(v, q, q, v, out, lse, pattern);
  expect(out.values<double>()[1] == 3, "attention");
  expect(std::abs(dv.values<double>()[0] - 4) < 1e-12, "its gradient");

  const std::array keep{false, true};
  const AttentionOptions options{.scale = 1.0, .key_mask = keep};
  sparse_attention_into({out, lse}, q, q, v, pattern, options);
  sparse_attention_backward_into({dq, dk, dv}, v, q, q, v, out, lse, pattern, options);
  expect(out.values<double>()[1] == 4 && dv.values<double>()[0] == 0, "key_mask");

  const std::array bias{0.0, std::log(3.0), 0.0};
  const AttentionOptions biased{.bias = bias};
  sparse_attention_into({out, lse}, q, q, v, pattern, biased);
  const Tensor dbias = biased_attention_backward(v, q, q, v, out, lse, pattern, biased).dbias;
  expect(std::abs(out.values<double>()[1] - 2.5) < 1e-12, "bias");
  biased_attention_backward_into({dq, dk, dv, dbias}, v, q, q, v, out, lse, pattern, biased);
  expect(std::abs(dbias.values<double>()[2] - 1.5) < 1e-12, "its gradient");
  const AttentionGradients<Tensor> all =
      sparse_attention_backward(v, q, q, v, out, lse, pattern, biased, {}, {.bias = true});
  expect(all.dbias && all.dbias->values<double>()[2] == dbias.values<double>()[2], "wanted");

  const std::array table{std::log(3.0), 0.0, 0.0};
  const AttentionOptions relative{.relative_bias = table};
  sparse_attention_into({out, lse}, q, q, v, pattern, relative);
  const auto dtable = sparse_attention_backward(v, q, q, v, out, lse, pattern, relative, {},
                                                {.relative_bias = true})
                          .drelative_bias;
  expect(dtable && std::abs(dtable->values<double>()[0] + 1.5) < 1e-12, "relative_bias");
}

void chosen_keys() {
  const std::vector<double> ones(3, 1);
  const std::vector<double> keys{0, 0, 1};
  const std::vector<double> values{2, 4, 8};
  const TensorView q(ones, {3, 1});
  const TensorView k(keys, {3, 1});
  const TensorView v(values, {3, 1});
  const Tensor indices = top_keys(q, k, 1, {.block_size = 2, .causal = true});
  const SelectedOptions options{.block_size = 2, .causal = true};
  const auto [out, lse] = selected_attention(q, k, v, indices, options);
  const auto [dq, dk, dv] = selected_attention_backward(v, q, k, v, out, lse, indices, options);
  expect(indices.values<int32_t>()[1] == 0 && indices.values<int32_t>()[2] == 1, "top_keys");
  expect(out.values<double>()[1] == 3 && out.values<double>()[2] == 8, "selected_attention");
  expect(std::abs(dv.values<double>()[0] - 4) < 1e-12, "its gradient");

  const std::vector<int> ends{0, 2, 2, 3, 0, 0};
  sparse_attention_into({out, lse}, q, k, v, {}, {.key_range = TensorView(ends, {3, 2})});
  expect(out.values<double>()[0] == 3 && out.values<double>()[2] == 0, "key_range");
}

void linear_layers() {
  const std::vector<float> ones(4, 1);
  const TensorView x(ones, {2, 2});
  const TensorView w(ones, {2, 2});
  const TensorView grad(ones, {2, 2});
  const PackedWeight packed = pack_weight(w, Compute::kInt8);
  const LinearOptions options{.activation = Activation::kRelu};
  const Tensor y = linear(x, packed, options);
  const auto [dx, dw, dbias] = linear_backward(grad, x, packed, options);
  expect(y.values<float>()[0] == 2 && dw.values<float>()[0] == 2, "a linear layer");

  const PackedWeight stored = PackedWeight::from_values(to_string(packed.compute()), packed.dtype(),
                                                        packed.values(), packed.scales());
  expect(stored.shape() == w.shape() && stored.nbytes() == packed.nbytes(), "a stored weight");
  expect(stored.unpack().values<float>()[3] == 1, "unpack");
  std::cout << to_string(stored) << '\n';

  linear_into(y, x, w, {.alpha = 3});
  linear_backward_into({dx, dw, dbias}, y, x, stored);
  expect(dbias.values<float>()[1] == 12, "the same, into given outputs");
}

void inverses() {
  const std::vector<std::complex<float>> entries{2, 0, 0, 4, 1, 2, 2, 4};
  const TensorView both(entries, {2, 2, 2});
  const auto [inverses, info, rcond] = inverse_ex(both);
  inverse_ex_into({inverses, info, rcond}, both);
  expect(info.values<int32_t>()[1] == 2 && rcond.values<float>()[0] == 0.5F, "verdicts");
  expect_error<SingularMatrixError>([&] { return inverse(both); }, "a singular matrix is refused");

  const TensorView a(entries.data(), {2, 2});
  const Tensor y = inverse(a);
  const Tensor da = inverse_backward(a, y);
  inverse_into(y, a);
  inverse_backward_into(da, a, y);
  expect(da.values<std::complex<float>>()[3] == -0.25F, "an inverse and its gradient");
}

void sparse_arrays() {
  std::vector<int32_t> offsets{0, 1, 3};
  std::vector<int32_t> columns{2, 0, 1};
  std::vector<float> values{5, 6, 7};
  const std::vector<float> factors{10, 100};
  const Csr counts(offsets, columns, values, {2, 3});
  const Csr scaled(multiply(counts, TensorView(factors, {2, 1})));
  multiply_into(counts, counts, 2);
  const Tensor shifted = add(counts, 1).to_dense();
  expect(scaled.nnz() == 3 && scaled.values().data<float>()[2] == 700, "a product keeps a pattern");
  expect(shifted.values<float>()[2] == 11 && scaled.columns().size() == 3, "a sum is dense");

  const Csc turned(counts.offsets(), counts.indices(), counts.values(), {3, 2});
  const Csr listed = Csr::from_coordinates(turned.rows(), columns, values, {3, 3});
  const std::vector<int64_t> row{0};
  const RowSparse first(row, TensorView(values, {1, 3}), {2, 3});
  expect(RowSparse(listed).rows().size() == 3 && first.is_sparse(), "other storages");
  expect(subtract(counts, first).storage() == Storage::kCsr, "a mix of storages is CSR");
  expect(divide(1, counts).values().owner() != nullptr && AnyArray(1).is_number(), "ownership");

  add_into(shifted, shifted, first);
  subtract_into(shifted, shifted, counts);
  divide_into(shifted, shifted, 2);
  expect(shifted.values<float>()[0] == 5.5F && counts.values().is_writable(), "updates in place");
  for (const auto& [da, db] :
       {add_backward(shifted, counts, 2), subtract_backward(shifted, counts, 2),
        multiply_backward(shifted, counts, 2), divide_backward(shifted, counts, 2)}) {
    expect(da.nnz() == 3 && db.shape() == Dims{}, "a gradient has its operand's pattern");
  }
}

void graphs() {
  const std::vector<int32_t> offsets{0, 1, 3};
  const std::vector<int32_t> columns{1, 0, 1};
  const std::vector<float> values{5, 6, 7};
  const std::vector<float> features{1, 10};
  const Csr adjacency(offsets, columns, values, {2, 2});
  const TensorView column(features, {2, 1});
  const TensorView row(features, {1, 2});
  const Tensor messages = matmul(adjacency, column);
  const Csr scores(sampled_matmul(adjacency, column, row));
  const Tensor degrees = sum(adjacency, 1);
  expect(messages.values<float>()[1] == 76 && degrees.values<float>()[1] == 13, "sparse products");
  expect(matmul_backward(messages, adjacency, column).da.nnz() == scores.nnz() &&
             sampled_matmul_backward(scores, adjacency, column, row).db.shape() == row.shape() &&
             sum_backward(degrees, adjacency, 1).is_sparse(),
         "their gradients");

  const std::vector<int32_t> ends{1, 0, 1, 0, 1, 1};
  const TensorView edge_index(ends, {2, 3});
  const TensorView x(features, {2, 1, 1});
  const auto [out, weights] = edge_attention(x, x, x, edge_index, {.scale = 0});
  const EdgeGradients gradients =
      edge_attention_backward(out, x, x, x, weights, edge_index, {.scale = 0});
  expect(out.values<float>()[1] == 5.5F && gradients.dv.size() == 2, "attention along edges");
  const Pattern pattern = Pattern::causal(2);
  const Tensor of_pairs = attention_weights(column, column, pattern);
  expect(attention_weights_backward(of_pairs, column, column, pattern).dq.size() == 2 &&
             of_pairs.values<float>()[0] == 1,
         "attention's weights");
}

void operators() {
  for (const Backend& backend : registry().backends()) {
    std::cout << "back end: " << backend.name << '\n';
  }
  const Registry plain(registry().operators(), registry().only("reference").backends());
  const std::vector<float> one{1};
  const TensorView x(one, {1, 1});
  const Arguments arguments{{x, x, x, Pattern::causal(1), {}}, {Attribute()}};
  expect(infer_outputs(plain.find("sparse_attention"), arguments)[1].shape == Dims{1}, "shapes");
  const std::vector<Tensor> results = plain.call("sparse_attention", arguments);
  plain.call("sparse_attention", arguments,
             std::array<MutableTensorView, 2>{results[0], results[1]});
  expect(results[0].values<float>()[0] == 1, "a call by name");
  expect(plain.evaluate("add", {{x, x}, {}})[0].values().data<float>()[0] == 2, "any storage");

  Backend one_kernel = registry().backends().front();
  one_kernel.kernels.resize(1);
  expect(check_backends({one_kernel}).at(0).failure.empty(), "the best kernel passes its check");
}

void devices() {
  const Device device = find_device("cpu");
  const std::vector<float> values{5, 6};
  const Tensor copy = to_device(values, device);
  const AnyArray sparse = parts_to_device(Csr(copy), device);
  set_stream(device, current_stream(device));
  synchronize(device);
  expect(device.is_cpu() && sparse.values().data<float>()[1] == 6, "copies");
  expect_error<DeviceError>([] { return find_device("npu"); }, "a device needs its plug-in");
  expect_error<BuildError>([] { load_library("npu.so"); }, "a plug-in needs its file");
}

/// A host's thread pool would go here.
class OneThread : public Executor {
 public:
  void run(int /*threads*/, const std::function<void()>& work) override { work(); }
};

}  // namespace

int main() {
  OneThread executor;
  set_executor(&executor);
  set_num_threads(num_threads());
  tensors();
  patterns();
  attention();
  chosen_keys();
  linear_layers();
  inverses();
  sparse_arrays();
  graphs();
  operators();
  devices();
  set_executor(nullptr);
  if (failures > 0) return 1;
  std::cout << "Oarlock " << version() << " works, with " << instruction_set() << " kernels.\n";
}
