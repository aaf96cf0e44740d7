// From a call's arguments to arrays that are checked and in order.
#pragma once

#include <string_view>
#include <vector>

#include "backends/gpu/elementwise/checks.h"
#include "backends/gpu/elementwise/formats.h"

namespace oarlock::gpu::elementwise {

inline bool is_wide_part(const OarlockTensor& part) {
  const DType dtype = AnyView(part).dtype();
  return dtype.bits >= 32 && dtype != kInt32;
}

inline Lines read_lines(const Call& call, const OarlockArgument& given) {
  Lines lines = lines_for(storage_of(given), shape_of(given), given.parts[1].shape[0]);
  const bool is_wide =
      is_wide_part(given.parts[0]) || is_wide_part(given.parts[1]) || lines.needs_wide();
  const auto plain = [&](const OarlockTensor& part) {
    return Indices{packed(call, values_of(part), is_wide ? kInt64 : kInt32).source.data, is_wide};
  };
  lines.indices = plain(given.parts[1]);
  if (given.kind == OARLOCK_ROW_SPARSE) {
    return one_line(call, lines.length, lines.entries, lines.indices);
  }
  lines.offsets = plain(given.parts[0]);
  return lines;
}

/// A dense array keeps its type, since a sparse result may need few of its elements.
inline Array read_array(const Call& call, const OarlockArgument& given, bool has_values) {
  Values values = values_of(given.parts[given.num_parts - 1]);
  if (!has_values) {
    values = broadcast(row_major(call.on_device(Pack<int64_t>{}), call.dtype(), {}), values.shape);
  }
  if (given.kind == OARLOCK_NUMBER) {
    visit_type(call.dtype(), [&]<class T>(T) {
      const Pack<T> number{{load_as<T>(values.source.data, values.source.dtype, 0)}};
      values.source = {call.on_device(bits_as<Pack<int64_t>>(number)), call.dtype()};
    });
  }
  if (storage_of(given) == Storage::kDense) return dense_array(values);
  return {storage_of(given), shape_of(given), read_lines(call, given),
          packed(call, values, call.dtype())};
}

/// One wait serves for all the arrays.
inline std::vector<Verdict> check_arrays(const Call& call, const std::vector<Array>& arrays) {
  const auto count = static_cast<int64_t>(arrays.size());
  const int64_t bytes = count * int64_t{sizeof(Verdict)};
  auto* on_device = call.room<Verdict>(count);
  call.fill(on_device, 0xff, bytes);
  for (int64_t place = 0; place < count; ++place) {
    if (arrays[place].is_sparse()) queue_check(call, arrays[place].lines, on_device + place);
  }
  std::vector<Verdict> verdicts(count);
  call.download(verdicts.data(), on_device, bytes);
  return verdicts;
}

/// The inputs of these names. A backward operator's last is grad. That named `unread` gets zeros
/// for its values.
inline std::vector<Array> read_operands(const Call& call, const std::vector<const char*>& names,
                                        std::string_view unread = {}) {
  const auto given = [&](size_t place) -> const OarlockArgument& {
    return call.raw_input(names[place]);
  };
  const bool has_grad = std::string_view(names.back()) == "grad";
  std::vector<Array> arrays(names.size());
  bool has_indices = false;
  for (size_t place = 0; place < arrays.size(); ++place) {
    arrays[place] = read_array(call, given(place), names[place] != unread);
    has_indices = has_indices || arrays[place].is_sparse();
  }
  if (!has_indices) return arrays;

  const std::vector<Verdict> verdicts = check_arrays(call, arrays);
  const auto findings = [&](size_t place) {
    return Findings(call, given(place), arrays[place].lines, verdicts[place]);
  };
  // Of several faults, this names the one that the CPU does.
  for (size_t place = 0; place < arrays.size(); ++place) {
    if (!arrays[place].is_sparse()) continue;
    findings(place).refuse_bad_offsets();
    if (has_grad) findings(place).refuse_bad_indices();
  }
  for (size_t place = 0; place < arrays.size(); ++place) {
    findings(place).refuse_bad_indices();
    if (verdicts[place].falls != Verdict::kFine) arrays[place] = put_in_order(call, arrays[place]);
  }
  return arrays;
}

}  // namespace oarlock::gpu::elementwise
