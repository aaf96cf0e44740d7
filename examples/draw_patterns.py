"""Draws a small picture of each kind of Pattern, for the manual. It needs Matplotlib."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from oarlock import Pattern

TOKENS = 36
PICTURE = Path(__file__).parents[1] / "docs" / "patterns.png"


def patterns() -> dict[str, Pattern]:
    rng = np.random.default_rng(0)
    causal = Pattern.causal(TOKENS)
    window = Pattern.window(TOKENS, left=4, right=4)
    global_tokens = Pattern.global_tokens(TOKENS, [0, 20])
    documents = Pattern.documents([10, 18, 8])
    nodes = np.arange(TOKENS)
    children, parents = nodes[1:], nodes[:-1] // 2
    tree = Pattern.from_edges(np.r_[children, parents], np.r_[parents, children], TOKENS)
    two_keys_each = np.stack([nodes // 6 * 6, nodes], axis=-1).ravel()
    return {
        "full": Pattern.full(TOKENS),
        "causal": causal,
        "window": window,
        "window, dilation=3": Pattern.window(TOKENS, left=4, dilation=3),
        "global_tokens": global_tokens,
        "documents": documents,
        "blocks": Pattern.blocks(rng.random((6, 6)) < 0.4, block_size=6),
        "neighborhood": Pattern.neighborhood((6, 6), kernel_size=3),
        "from_rule": Pattern.from_rule(lambda i, j: (j <= i) | (j < 12), TOKENS),
        "from_mask": Pattern.from_mask(rng.random((TOKENS, TOKENS)) < 0.15),
        "from_csr": Pattern.from_csr(2 * np.arange(TOKENS + 1), two_keys_each),
        "from_edges": tree,
        "window | global_tokens": window | global_tokens,
        "documents & causal": documents & causal,
        "causal - window": causal - window,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=PICTURE, help="the file to write")
    options = parser.parse_args(arguments)
    figure = Figure(figsize=(9, 6), layout="constrained")
    for place, (name, pattern) in enumerate(patterns().items(), start=1):
        axes = pattern.plot(figure.add_subplot(3, 5, place))
        axes.set(xlabel="", ylabel="", xticks=[], yticks=[])
        axes.set_title(name, fontsize="medium")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
