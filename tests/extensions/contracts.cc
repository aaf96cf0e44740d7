// Operators that use each trait, opt-in and kind of derivative that a definition can have.
#include <oarlock/extension.h>

#include <algorithm>
#include <complex>

using namespace oarlock::extension;

namespace {

void define_scale(Library& ops) {
  ops.define("scale")
      .input("x", "M?, N")
      .size("N", "number of columns", 4)
      .attribute<double>("factor")
      .output("y", "M?, N")
      .kernel<float>(
          kCpu,
          [](const Call& call) {
            const auto x = call.input<float>("x");
            for (int64_t i = 0; i < x.size(); ++i) {
              call.output<float>("y")[i] =
                  call.attribute<float>("factor") * x(i / x.shape(1), i % x.shape(1));
            }
          },
          kStrided);
}

/// Calls visit(pair, query, key). With no pattern, every query has every key.
template <class Visit>
void for_each_pair(const Call& call, int64_t queries, int64_t keys, const Visit& visit) {
  for (int64_t query = 0, pair = 0; query < queries; ++query) {
    for (int64_t key = 0; key < keys && !call.has("pattern"); ++key) {
      visit(pair++, query, key);
    }
    if (!call.has("pattern")) continue;
    call.pattern("pattern").for_each_key(query, [&](int64_t key) { visit(pair++, query, key); });
  }
}

void define_differences(Library& ops) {
  ops.define("differences", "x[i] - y[j] for each pair (i, j) of a pattern.")
      .input("x", "..., Lq")
      .input("y", "..., Lk")
      .input("pattern", "Lq, Lk", trait::kPattern)
      .output("z", "..., nnz(pattern)")
      .backward("differences_backward")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto x = call.input<double>("x");
        const auto y = call.input<double>("y");
        const auto z = call.output<double>("z");
        for (int64_t item = 0; item * z.shape(-1) < z.size(); ++item) {
          for_each_pair(call, x.shape(-1), y.shape(-1), [&](int64_t pair, int64_t i, int64_t j) {
            z[item * z.shape(-1) + pair] = x[item * x.shape(-1) + i] - y[item * y.shape(-1) + j];
          });
        }
      });
  ops.define("differences_backward")
      .input("grad", "..., nnz(pattern)")
      .input("x", "..., Lq")
      .input("y", "..., Lk")
      .input("pattern", "Lq, Lk", trait::kPattern)
      .output_like("dx", "x")
      .output_like("dy", "y")
      .kernel<double>(kCpu,
                      [](const Call& call) {
                        const auto grad = call.input<double>("grad");
                        const int64_t queries = call.input("x").shape(-1);
                        const int64_t keys = call.input("y").shape(-1);
                        double* dx = call.output<double>("dx").data();
                        double* dy = call.has("dy") ? call.output<double>("dy").data() : nullptr;
                        std::fill_n(dx, call.input("x").size(), 0);
                        std::fill_n(dy, dy != nullptr ? call.input("y").size() : 0, 0);
                        for (int64_t item = 0; item * grad.shape(-1) < grad.size(); ++item) {
                          for_each_pair(
                              call, queries, keys, [&](int64_t pair, int64_t i, int64_t j) {
                                dx[item * queries + i] += grad[item * grad.shape(-1) + pair];
                                if (dy != nullptr)
                                  dy[item * keys + j] -= grad[item * grad.shape(-1) + pair];
                              });
                        }
                      },
                      {}, {"dy=None"});
  ops.define("neighbour_sums")
      .input("x", "L")
      .input("pattern", "L, L", trait::kPattern | kOptional)
      .output("y", "L")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto x = call.input<double>("x");
        const auto y = call.output<double>("y");
        std::fill_n(y.data(), y.size(), 0);
        for_each_pair(call, x.size(), x.size(),
                      [&](int64_t, int64_t i, int64_t j) { y[i] += x[j]; });
      });
}

double dot_at(const Call& call, const char* first, const char* second, int64_t item) {
  const auto a = call.input<double>(first);
  const auto b = call.input<double>(second);
  double sum = 0;
  for (int64_t i = item * a.shape(-1); i < (item + 1) * a.shape(-1); ++i) {
    sum += a[i] * b[i];
  }
  return sum;
}

void define_dot(Library& ops) {
  const auto define = [&](const char* name) {
    return ops.define(name)
        .input("a", "..., N", trait::kBroadcasts)
        .input("b", "..., N", trait::kBroadcasts);
  };
  define("dot")
      .output("y", "...")
      .forward_mode("dot_tangent")
      .kernel<double>(kCpu, [](const Call& call) {
        for (int64_t item = 0; item < call.output("y").size(); ++item) {
          call.output<double>("y")[item] = dot_at(call, "a", "b", item);
        }
      });
  define("dot_tangent")
      .input("tangent_a", "..., N", trait::kBroadcasts)
      .input("tangent_b", "..., N", trait::kBroadcasts | kOptional)
      .output("tangent_y", "...")
      .kernel<double>(kCpu, [](const Call& call) {
        for (int64_t item = 0; item < call.output("tangent_y").size(); ++item) {
          call.output<double>("tangent_y")[item] =
              dot_at(call, "tangent_a", "b", item) +
              (call.has("tangent_b") ? dot_at(call, "a", "tangent_b", item) : 0);
        }
      });
}

void define_square(Library& ops) {
  ops.define("square")
      .input("x", "...")
      .output("y", "...", trait::kInPlace)
      .formula("dx", "2 * x * grad")
      .formula("tangent_y", "2 * x * tangent_x")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto x = call.input<double>("x");
        std::transform(x.data(), x.data() + x.size(), call.output<double>("y").data(),
                       [](double value) { return value * value; });
      });
}

/// y = factor * x * w + b, where w and b may be left out.
void define_shifted(Library& ops) {
  ops.define("shifted")
      .input("x", "...", trait::kBroadcasts)
      .input("w", "...", trait::kBroadcasts | kOptional)
      .input("b", "...", trait::kBroadcasts | trait::kUnrounded | kOptional)
      .attribute("factor", 1.0)
      .output("y", "...")
      .formula("dx", "factor * grad * conj(w)")
      .formula("dw", "factor * grad * conj(x)")
      .formula("db", "grad")
      .formula("tangent_y", "factor * (tangent_x * w + x * tangent_w) + tangent_b")
      .kernel<double, std::complex<double>>(kCpu, []<class T>(const Call& call) {
        const auto y = call.output<T>("y");
        for (int64_t i = 0; i < y.size(); ++i) {
          y[i] = call.attribute<double>("factor") * call.input<T>("x")[i] *
                     (call.has("w") ? call.input<T>("w")[i] : 1) +
                 (call.has("b") ? call.input<T>("b")[i] : 0);
        }
      });
}

void define_rows(Library& ops) {
  ops.define("running_sums", "Down the rows of x + y, so its rows are not independent.")
      .input("x", "M?, N")
      .input_like("y", "x")
      .output_like("sums", "x")
      .formula("tangent_sums", "running_sums(tangent_x, tangent_y)")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto sums = call.output<double>("sums");
        for (int64_t i = 0; i < sums.shape(0); ++i) {
          for (int64_t j = 0; j < sums.shape(1); ++j) {
            sums(i, j) = call.input<double>("x")(i, j) + call.input<double>("y")(i, j) +
                         (i > 0 ? sums(i - 1, j) : 0);
          }
        }
      });
  ops.define("above", "Whether x is above the limit.")
      .input("x", "M?, N", trait::kBroadcasts)
      .input("limit", "M?, N?", trait::kBroadcasts | trait::kAnyType)
      .output<bool>("flags", "M?, N")
      .kernel<double>(kCpu, [](const Call& call) {
        dispatch<int64_t, double>(call.input("limit").dtype(), [&]<class T>() {
          for (int64_t i = 0; i < call.output("flags").size(); ++i) {
            call.output<bool>("flags")[i] =
                call.input<double>("x")[i] > static_cast<double>(call.input<T>("limit")[i]);
          }
        });
      });
  ops.define("empty")
      .input<int64_t>("x", "N", trait::kAnyStorage)
      .output<int64_t>("y", "?")
      .kernel<int64_t>(kCpu,
                       [](const Call& call) {
                         if (call.has("y")) call.allocate<int64_t>("y", {0});
                       },
                       {}, {"y=None"});
}

void define_bits(Library& ops) {
  Definition bits = ops.define("bits", "The widths of its inputs' types, as its kernel gets them.");
  bits.input("x", "*")
      .input("table", "*", trait::kUnrounded)
      .input("places", "*", trait::kIndices)
      .output<int64_t>("widths", "3")
      .output("sum", "", trait::kSums);
  for (const DType dtype : {kFloat32, oarlock::kBFloat16, oarlock::kFloat16}) {
    bits.kernel(kCpu, dtype, [](const Call& call) {
      for (int place = 0; const char* name : {"x", "table", "places"}) {
        call.output<int64_t>("widths")[place++] = call.input(name).dtype().bits;
      }
      call.output<float>("sum")() = 0;
    });
  }
}

void define_modes(Library& ops) {
  const auto report = [](const Call& call) {
    const auto text = call.attribute<std::string>("mode") + (call.has("hurry") ? "!" : "");
    const auto length = static_cast<int64_t>(text.size());
    std::copy(text.begin(), text.end(), call.allocate<uint8_t>("text", {length}).data());
  };
  ops.define("modes", "Its mode, and ! if it may hurry.")
      .input("x", "N")
      .input("extra", "N", kOptional)
      .attribute("mode", "old")
      .choices("mode", {"old", "new"})
      .option<bool>("hurry")
      .output<uint8_t>("text", "?")
      .opt_in("extra")
      .opt_in("mode=new")
      .opt_in("long", "more than 4 elements")
      .permission("hurry")
      .rule([](const Call& call) {
        if (call.input("x").size() > 4) call.use("long");
      })
      .kernel<float>(kCpu, report)
      .kernel<double>(kCpu, report, {}, {"extra", "mode=new", "long", "hurry", "yet_to_come"});
}

}  // namespace

OARLOCK_EXTENSION(ops) {
  define_scale(ops);
  define_differences(ops);
  define_dot(ops);
  define_square(ops);
  define_shifted(ops);
  define_rows(ops);
  define_bits(ops);
  define_modes(ops);
}
