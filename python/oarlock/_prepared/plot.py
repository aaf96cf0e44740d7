"""Drawing a pattern with Matplotlib, which is optional."""

import math
from typing import Any

from oarlock._arrays.scalars import integer

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.colors import PowerNorm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Pattern.plot needs Matplotlib: pip install matplotlib") from error


def draw_pattern(pattern: Any, ax: Axes | None, head: int, cells: Any) -> Axes:
    *leading, queries, keys = pattern.shape
    heads = math.prod(leading)
    if not 0 <= integer("Pattern.plot", "head", head) < heads:
        raise ValueError(f"Pattern.plot: head is {head}, but the pattern has {heads} heads")
    pictures = pattern.density(cells)
    picture = pictures.reshape(heads, *pictures.shape[-2:])[head]

    if ax is None:
        _, ax = pyplot.subplots()
    if picture.size:
        # The power keeps a lone global token visible in a long sequence.
        shades = PowerNorm(0.4, vmin=0, vmax=picture.max() or 1)
        extent = (-0.5, keys - 0.5, queries - 0.5, -0.5)
        aspect = "equal" if queries == keys else "auto"
        ax.imshow(picture, cmap="Blues", norm=shades, extent=extent, aspect=aspect)  # type: ignore[arg-type]
    ax.set(xlabel="key", ylabel="query")
    ax.set_title(f"{pattern}, head {head}" if leading else str(pattern), fontsize="medium")
    return ax
