#include "core/pattern/neighborhood.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/message.h"
#include "core/pattern/rules.h"

namespace oarlock {
namespace {

constexpr size_t kWordsOfAxis = 5;

/// Among the `length` tokens that have one remainder of the dilation.
KeyBounds window_within(const GridAxis& axis, int64_t index, int64_t length) {
  // The tokens of a stride all take the window of one among them.
  const int64_t first = index / axis.stride * axis.stride;
  if (axis.causal) {
    return {std::max<int64_t>(std::min(first + axis.stride, length) - axis.kernel_size, 0),
            index + 1};
  }
  const int64_t leader = std::min(first + axis.stride / 2, length - 1);
  const int64_t start =
      std::clamp<int64_t>(leader - axis.kernel_size / 2, 0, length - axis.kernel_size);
  return {start, start + axis.kernel_size};
}

KeyRun window_along(const GridAxis& axis, int64_t index) {
  const int64_t remainder = index % axis.dilation;
  const auto [first, end] =
      window_within(axis, index / axis.dilation, ceil_div(axis.size - remainder, axis.dilation));
  return {static_cast<int32_t>(first * axis.dilation + remainder),
          static_cast<int32_t>(end - first), static_cast<int32_t>(axis.dilation)};
}

int64_t pairs_along(const GridAxis& axis) {
  if (!axis.causal) return axis.size * axis.kernel_size;
  int64_t pairs = 0;
  for (int64_t index = 0; index < axis.size; ++index) {
    pairs += window_along(axis, index).count;
  }
  return pairs;
}

class NeighborhoodRule final : public RowRule {
 public:
  explicit NeighborhoodRule(std::span<const GridAxis> axes) {
    std::ranges::copy_backward(axes, axes_.end());
  }

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    const auto& [depth, height, width] = axes_;
    const KeyRun frames = window_along(depth, query / width.size / height.size);
    const KeyRun lines = window_along(height, query / width.size % height.size);
    const KeyRun columns = window_along(width, query % width.size);
    room.clear();
    RunWriter writer(room);
    for (int64_t frame = frames.start; frame <= frames.last(); frame += frames.step) {
      for (int64_t line = lines.start; line <= lines.last(); line += lines.step) {
        const auto first = static_cast<int32_t>((frame * height.size + line) * width.size);
        writer.add_run({first + columns.start, columns.count, columns.step});
      }
    }
    writer.end_row();
    return {room};
  }

  [[nodiscard]] RowLoad load() const override {
    const auto& [depth, height, width] = axes_;
    const auto runs = static_cast<double>(depth.kernel_size * height.kernel_size);
    int64_t reach = 0;
    for (const GridAxis& axis : axes_) {
      reach = reach * axis.size + (axis.kernel_size - 1) * axis.dilation;
    }
    return {runs, width.dilation > 1 ? runs * static_cast<double>(width.kernel_size) : 0,
            static_cast<double>(reach + 1)};
  }

  void encode(std::vector<int64_t>& words) const override {
    words.push_back(kNeighborhoodRule);
    for (const GridAxis& axis : axes_) {
      words.insert(words.end(),
                   {axis.size, axis.kernel_size, axis.dilation, axis.stride, axis.causal ? 1 : 0});
    }
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    return pairs_along(axes_[0]) * pairs_along(axes_[1]) * pairs_along(axes_[2]);
  }

 private:
  /// A grid of fewer has axes of size 1 in front.
  std::array<GridAxis, kMostGridAxes> axes_{};
};

}  // namespace

int64_t check_grid(std::span<const GridAxis> axes) {
  constexpr std::string_view kWho = "Pattern.neighborhood";
  if (axes.empty() || axes.size() > kMostGridAxes) {
    fail(kWho, "grid has ", axes.size(), " axes, but must have from 1 to ", kMostGridAxes);
  }
  int64_t tokens = 1;
  for (size_t place = 0; place < axes.size(); ++place) {
    const GridAxis& axis = axes[place];
    const auto require = [&](const char* name, int64_t value, int64_t most, const char* why) {
      if (value >= 1 && value <= most) return;
      fail(kWho, name, " is ", value, " along axis ", place, ", but must be from 1 to ", most, why);
    };
    require("the grid's size", axis.size, kMaxLength / tokens,
            ", as a pattern's length is limited");
    require("kernel_size", axis.kernel_size, axis.size, ", which is the grid's size");
    require("dilation", axis.dilation, axis.size / axis.kernel_size,
            ", so that the dilated kernel fits in the grid");
    require("stride", axis.stride, axis.kernel_size, ", which is kernel_size");
    tokens *= axis.size;
  }
  return tokens;
}

FormulaPtr neighborhood_rule(std::span<const GridAxis> axes) {
  return formula_of(std::make_unique<NeighborhoodRule>(axes));
}

FormulaPtr decode_neighborhood(Extent shape, std::span<const int64_t> words) {
  if (words.size() != kMostGridAxes * kWordsOfAxis) return nullptr;
  std::vector<GridAxis> axes;
  for (; !words.empty(); words = words.subspan(kWordsOfAxis)) {
    axes.push_back({words[0], words[1], words[2], words[3], words[4] != 0});
  }
  const int64_t tokens = check_grid(axes);
  return tokens == shape.queries && tokens == shape.keys ? neighborhood_rule(axes) : nullptr;
}

}  // namespace oarlock
