// Operators that use each part of extension.h, for the C++ and the Python tests.
#include <oarlock/extension.h>

#include <algorithm>
#include <numeric>
#include <sstream>

using namespace oarlock::extension;

namespace {

void define_affine(Library& ops) {
  ops.define("affine", "x * gain, plus the shift if there is one.")
      .input("x", "..., N")
      .input("gain", "N")
      .input("shift", "N", kOptional)
      .output("y", "..., N")
      .backward("affine_backward")
      .kernel<float, double>(kCpu, []<class T>(const Call& call) {
        const auto x = call.input<T>("x");
        const auto gain = call.input<T>("gain");
        const T* shift = call.has("shift") ? call.input<T>("shift").data() : nullptr;
        const auto y = call.output<T>("y");
        for (int64_t i = 0, n = gain.size(); i < x.size(); ++i) {
          y[i] = x[i] * gain[i % n] + (shift != nullptr ? shift[i % n] : 0);
        }
      });
  ops.define("affine_backward")
      .input("grad", "..., N")
      .input("shift", "N", kOptional)
      .output_like("dshift", "shift")
      .kernel<float, double>(kCpu, []<class T>(const Call& call) {
        if (!call.has("dshift")) return;
        const auto grad = call.input<T>("grad");
        const auto sums = call.output<T>("dshift");
        std::fill_n(sums.data(), sums.size(), 0);
        for (int64_t i = 0; i < grad.size(); ++i) {
          sums[i % sums.size()] += grad[i];
        }
      });
}

void define_concat(Library& ops) {
  ops.define("concat")
      .input("xs", "N[i], D", kList)
      .output("y", "sum(N[i]), D")
      .output<int64_t>("ends", "len(xs)")
      .backward("concat_backward")
      .kernel<float, int32_t>(kCpu, []<class T>(const Call& call) {
        T* next = call.output<T>("y").data();
        int64_t* end = call.output<int64_t>("ends").data();
        int64_t rows = 0;
        for (const auto& x : call.inputs<T>("xs")) {
          next = std::copy_n(x.data(), x.size(), next);
          *end++ = rows += x.shape(0);
        }
      });
  ops.define("concat_backward")
      .input("grad_y", "sum(N[i]), D")
      .input("xs", "N[i], D", kList)
      .output_like("dxs", "xs")
      .kernel<float>(kCpu, [](const Call& call) {
        const float* next = call.input<float>("grad_y").data();
        for (const auto& dx : call.outputs<float>("dxs")) {
          std::copy_n(next, dx.size(), dx.data());
          next += dx.size();
        }
      });
}

void define_add_each(Library& ops) {
  ops.define("add_each")
      .input("xs", "*", kList)
      .input_like("steps", "xs")
      .output_like("ys", "xs")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto xs = call.inputs<double>("xs");
        const auto steps = call.inputs<double>("steps");
        const auto ys = call.outputs<double>("ys");
        for (size_t item = 0; item < xs.size(); ++item) {
          for (int64_t i = 0; i < xs[item].size(); ++i) {
            ys[item][i] = xs[item][i] + steps[item][i];
          }
        }
      });
}

void define_cube(Library& ops) {
  const auto each = [](const Call& call, const char* to, auto value) {
    const auto x = call.input<double>("x");
    for (int64_t i = 0; i < x.size(); ++i) {
      call.output<double>(to)[i] = value(x[i], i);
    }
  };
  using Each = decltype(each);
  ops.define("cube")
      .input("x", "...")
      .output("y", "...")
      .backward("cube_backward")
      .kernel<double>(kCpu, [](const Call& call) {
        Each()(call, "y", [](double x, int64_t) { return x * x * x; });
      });
  ops.define("cube_backward")
      .input("grad", "...")
      .input("x", "...")
      .output("dx", "...")
      .backward("cube_backward_backward")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto grad = call.input<double>("grad");
        Each()(call, "dx", [&](double x, int64_t i) { return 3 * x * x * grad[i]; });
      });
  ops.define("cube_backward_backward")
      .input("grad_dx", "...")
      .input("grad", "...")
      .input("x", "...")
      .output("dgrad", "...")
      .output("dx", "...")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto outer = call.input<double>("grad_dx");
        const auto grad = call.input<double>("grad");
        Each()(call, "dgrad", [&](double x, int64_t i) { return 3 * x * x * outer[i]; });
        Each()(call, "dx", [&](double x, int64_t i) { return 6 * x * grad[i] * outer[i]; });
      });
}

// The backward operator takes no gradient for the second output.
void define_double_and_square(Library& ops) {
  ops.define("double_and_square")
      .input("x", "N")
      .output("y", "N")
      .output("square", "N")
      .backward("double_and_square_backward")
      .kernel<float>(kCpu, [](const Call& call) {
        const auto x = call.input<float>("x");
        for (int64_t i = 0; i < x.size(); ++i) {
          call.output<float>("y")[i] = 2 * x[i];
          call.output<float>("square")[i] = x[i] * x[i];
        }
      });
  ops.define("double_and_square_backward")
      .input("grad", "N")
      .output("dx", "N")
      .kernel<float>(kCpu, [](const Call& call) {
        const auto grad = call.input<float>("grad");
        for (int64_t i = 0; i < grad.size(); ++i) {
          call.output<float>("dx")[i] = 2 * grad[i];
        }
      });
}

template <class T>
void spell(std::ostream& text, const Call& call, const char* single, const char* list) {
  text << call.attribute<T>(single) << " (";
  for (const T& item : call.attribute<std::vector<T>>(list)) {
    text << item << ";";
  }
  text << ") ";
}

void define_echo(Library& ops) {
  ops.define("echo", "Its attributes, as text.")
      .attribute("flag", true)
      .attribute("count", 3)
      .attribute("lambda", 0.5)
      .attribute("word", "it's")
      .attribute("flags", {true, false})
      .attribute("counts", {1, 2})
      .attribute("reals", std::vector<double>())
      .attribute("words", {"a", "b"})
      .output<uint8_t>("text", "?")
      .kernel<float>(kCpu, [](const Call& call) {
        std::ostringstream stream;
        spell<bool>(stream, call, "flag", "flags");
        spell<int>(stream, call, "count", "counts");
        spell<double>(stream, call, "lambda", "reals");
        spell<std::string>(stream, call, "word", "words");
        const std::string text = stream.str();
        const auto length = static_cast<int64_t>(text.size());
        std::copy(text.begin(), text.end(), call.allocate<uint8_t>("text", {length}).data());
      });
}

void define_shapes(Library& ops) {
  ops.define("window_sums")
      .input("x", "N")
      .attribute("step", 1)
      .attribute<int64_t>("width")
      .output("y", "(N - width) / step + 1")
      .kernel<double>(kCpu, [](const Call& call) {
        const auto y = call.output<double>("y");
        for (int64_t i = 0; i < y.size(); ++i) {
          const double* first = &call.input<double>("x")[i * call.attribute<int64_t>("step")];
          y[i] = std::accumulate(first, first + call.attribute<int64_t>("width"), 0.0);
        }
      });
  ops.define("take")
      .input<int32_t>("places", "...")
      .input("table", "N, 2")
      .output("rows", "..., 2")
      .kernel<float, double>(kCpu, []<class T>(const Call& call) {
        const auto places = call.input<int32_t>("places");
        const auto table = call.input<T>("table");
        for (int64_t i = 0; i < places.size(); ++i) {
          if (places[i] < 0 || places[i] >= table.shape(0)) fail("a place is ", places[i]);
          std::copy_n(&table(places[i], 0), 2, &call.output<T>("rows")[2 * i]);
        }
      });
  ops.define("sizes_without", "Zeros of x's shape, less one axis, as bytes.")
      .input("x", "*")
      .attribute("axis", -1)
      .output("y", "*")
      .rule([](const Call& call) {
        const AnyView x = call.input("x");
        const int axis = call.attribute<int>("axis");
        Shape shape = x.shape();
        if (x.shape(axis) == 0) fail("the axis ", axis, " of x is empty");
        shape.erase(shape.begin() + (axis + x.rank()) % x.rank());
        call.set_output("y", shape, kDTypeOf<uint8_t>);
      })
      .kernel<float>(kCpu, [](const Call& call) {
        const auto y = call.output<uint8_t>("y");
        std::fill_n(y.data(), y.size(), 0);
      });
  ops.define("positives")
      .input("x", "*")
      .output("y", "?")
      .kernel<float, int64_t>(kCpu, [](const Call& call) {
        dispatch<float, int64_t>(call.dtype(), [&]<class T>() {
          const auto x = call.input<T>("x");
          const auto found = call.scratch<T>(x.size());
          const auto is_positive = [](T value) { return value > 0; };
          T* end = std::copy_if(x.data(), x.data() + x.size(), found.data(), is_positive);
          std::copy(found.data(), end, call.allocate<T>("y", {end - found.data()}).data());
        });
      });
}

void define_layouts(Library& ops) {
  const auto report = [](const Call& call) {
    const auto x = call.input<float>("x");
    const auto facts = call.output<int64_t>("facts");
    facts[0] = reinterpret_cast<intptr_t>(x.data());
    facts[1] = x.stride(0);
    facts[2] = static_cast<int64_t>(x(1, 0));
  };
  ops.define("as_it_lies")
      .input("x", "?, ?")
      .output<int64_t>("facts", "3")
      .kernel<float>(kCpu, report, kStrided);
  ops.define("row_major")
      .input("x", "?, ?")
      .output<int64_t>("facts", "3")
      .kernel<float>(kCpu, report);
}

void define_pieces(Library& ops) {
  ops.define("pieces", "For each place, the start of the piece of a parallel loop that it is in.")
      .attribute<int64_t>("count")
      .attribute<int64_t>("grain")
      .attribute("fails_from", -1)
      .output("starts", "count")
      .kernel<int64_t>(kCpu, [](const Call& call) {
        const auto starts = call.output<int64_t>("starts");
        const auto fails_from = call.attribute<int64_t>("fails_from");
        call.parallel_for(starts.size(), call.attribute<int64_t>("grain"),
                          [&](int64_t first, int64_t end) {
                            if (fails_from >= 0 && first >= fails_from)
                              fail<TypeError>("the piece at ", first, " fails");
                            const auto own = call.scratch<int64_t>(end - first);
                            std::fill_n(own.data(), own.size(), first);
                            std::copy_n(own.data(), own.size(), &starts[first]);
                          });
      });
}

void misbehave(const Call& call) {
  const auto how = call.attribute<std::string>("how");
  if (how == "value") fail("n is ", 3, ", and ", 0.25, " is a ", kFloat32);
  if (how == "device") fail<DeviceError>("no chip");
  if (how == "invalid") throw std::invalid_argument("not that");
  if (how == "runtime") throw std::runtime_error("100% \xff broken");
  if (how == "literal") throw "plain text";
  if (how == "number") throw 7;
  if (how == "new") throw std::bad_alloc();
  if (how == "scratch") (void)call.scratch<double>(int64_t{1} << 60);
  if (how == "name") (void)call.input("z");
  if (how == "type") (void)call.input<double>("x");
  if (how == "attribute") (void)call.attribute<double>("how");
  if (how == "rank") call.allocate<float>("y", {2});
  if (how == "size") call.allocate<float>("y", {2, 3});
  if (how == "negative") call.allocate<float>("y", {-1, 2});
  if (how == "output") call.allocate<double>("y", {1, 2});
  if (how == "twice") (call.allocate<float>("y", {1, 2}), call.allocate<float>("y", {1, 2}));
}

}  // namespace

OARLOCK_EXTENSION(ops) {
  define_affine(ops);
  define_concat(ops);
  define_add_each(ops);
  define_cube(ops);
  define_double_and_square(ops);
  define_echo(ops);
  define_shapes(ops);
  define_layouts(ops);
  define_pieces(ops);
  ops.define("misbehave")
      .input("x", "*")
      .attribute<std::string>("how")
      .output("y", "?, 2")
      .kernel<float>(kCpu, misbehave);
}
