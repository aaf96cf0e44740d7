#include <map>
#include <set>

#include "core/call.h"
#include "fixtures.h"
#include "ops/kit/case.h"

namespace oarlock::test {
namespace {

using ::testing::IsEmpty;
using Names = std::set<std::string>;

/// Every optional input, attribute and choice.
Names options_of(const Contract& op) {
  Names options;
  for (const Operand& input : op.inputs) {
    if (input.is(trait::kOptional)) options.insert(input.name);
  }
  for (const AttributeSlot& slot : op.attributes) {
    if (slot.choices.empty()) options.insert(slot.name);
    for (const std::string& choice : slot.choices) {
      options.insert(slot.name + "=" + choice);
    }
  }
  return options;
}

/// Those that a plug-in for ABI version 1 has never heard of, and would get all the same.
Names unguarded_options(const Contract& op) {
  const std::map<std::string, Names> known{
      {"sparse_attention",
       {"key_mask", "bias", "seed_array", "grad_lse", "scale", "softcap", "dropout", "seed"}},
      {"linear",
       {"bias", "alpha", "activation=none", "activation=relu", "activation=gelu",
        "activation=gelu_tanh", "activation=silu", "compute=float", "compute=int8", "compute=int16",
        "compute=int32", "compute=int32_ll"}},
      {"inverse", {}},
      {"inverse_ex", {}},
      {"add", {}},
      {"subtract", {}},
      {"multiply", {}},
      {"divide", {}}};
  const auto old = known.find(op.name.substr(0, op.name.find("_backward")));
  if (old == known.end()) return {};
  Names options = options_of(op);
  // These are refused without a relative_bias, which guards them.
  options.erase("query_positions");
  options.erase("key_positions");
  std::erase_if(options, [&](const std::string& option) {
    const auto guards = [&](const OptIn& opt_in) {
      return option == opt_in.name || option == opt_in.name.substr(0, opt_in.name.find("=None")) ||
             option.starts_with(opt_in.name + "=");
    };
    return old->second.contains(option) || std::ranges::any_of(op.opt_ins, guards);
  });
  return options;
}

TEST(OptIns, EveryOptionThatIsNewerThanThePlugInsIsOne) {
  for (const Operator& op : registry().operators()) {
    EXPECT_THAT(unguarded_options(*op.contract), IsEmpty()) << op.name;
  }
  Contract grown = *registry().find("linear").contract;
  grown.attributes[1].choices.emplace_back("int4");
  EXPECT_EQ(unguarded_options(grown), Names{"compute=int4"});
  grown.opt_ins.push_back({"compute=int4", ""});
  EXPECT_THAT(unguarded_options(grown), IsEmpty());
}

// The check of the tuned kernels then shows that none of them falls to the reference.
TEST(OptIns, EachOneAndEachOptionOfAForwardOperatorHasACase) {
  for (const auto& [name, contract] : registry().operators()) {
    const Contract& op = *contract;
    Names unused = name.ends_with("_backward") ? Names() : options_of(op);
    for (const OptIn& opt_in : op.opt_ins) {
      unused.insert(opt_in.name);
    }
    const auto tick_off = [&](const Case& given) {
      const Call call(op, given.request.arguments);
      std::erase_if(unused, [&](const std::string& option) {
        if (const auto place = place_of(op.opt_ins, option)) {
          return std::ranges::count(call.opt_ins, &op.opt_ins[*place]) > 0;
        }
        const size_t sign = option.find('=');
        if (sign == std::string::npos) return call.has(option);
        return call.attribute<std::string>(option.substr(0, sign)) == option.substr(sign + 1);
      });
    };
    for (const DType dtype : op.dtypes) {
      if (!unused.empty()) op.cases(name, dtype, tick_off);
    }
    EXPECT_THAT(unused, IsEmpty()) << name;
  }
}

/// The built-in linear layer, as it would be if its mode int16 were new.
Operator linear_with_an_opt_in() {
  auto grown = std::make_shared<Contract>(*registry().find("linear").contract);
  grown->opt_ins.push_back({"compute=int16", "", false, OptIn::Kind::kAttribute, 1, "int16"});
  return {"linear", grown};
}

Backend marking(const char* name, float mark, std::vector<std::string> accepts) {
  const auto run = [mark](Call& call) { *call.output("y").data<float>() = mark; };
  return {name, Device::Kind::kCpu, {{"linear", kFloat32, run, std::move(accepts)}}};
}

TEST(OptIns, ACallGoesToTheFirstBackEndThatAcceptsIt) {
  const Registry both({linear_with_an_opt_in()},
                      {marking("old", 1, {}), marking("new", 2, {"compute=int16"})});
  const Tensor x = random_floats({1, 1}, 0);
  const auto mark = [&](const Registry& from, const Input& w, const Attribute& compute) {
    return from.call("linear", {{x, w}, {Attribute(), compute}})[0].values<float>()[0];
  };
  EXPECT_EQ(mark(both, x, "int8"), 1);
  EXPECT_EQ(mark(both, x, "int16"), 2);
  EXPECT_EQ(mark(both, pack_weight(x, Compute::kInt16), {}), 2);
  EXPECT_THAT(
      [&] { return mark(both.only("old"), x, "int16"); },
      Fails<DeviceError>("x is on cpu, whose kernel for float32 does not accept compute=int16"));
}

}  // namespace
}  // namespace oarlock::test
