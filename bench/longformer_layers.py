"""The self-attention layer of Longformer and LED at the base size, on its own code and on ours.

A time includes the layer's projections of queries, keys and values.
"""

import argparse
import copy
import functools
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table

from oarlock.transformers import use_oarlock
from timing import best_time

TOKENS, WIDTH = 4096, 768


def stock_model(kind: str) -> Any:
    if kind == "longformer":
        config = transformers.LongformerConfig(num_hidden_layers=1, attention_window=512)
    else:
        sizes = {"d_model": WIDTH, "encoder_attention_heads": 12, "decoder_attention_heads": 12}
        config = transformers.LEDConfig(
            encoder_layers=1, decoder_layers=1, attention_window=1024, **sizes
        )
    return transformers.AutoModel.from_config(config)


def step(model: Any, states: torch.Tensor, is_global: torch.Tensor, trains: bool) -> None:
    layer = next(own for own in model.modules() if hasattr(own, "query_global")).train(trains)
    mask = is_global * torch.finfo(states.dtype).max
    with torch.set_grad_enabled(trains):
        out = layer(states, mask, mask < 0, is_global, bool(is_global.any()))[0]
    if trains:
        out.sum().backward()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = Table("model", "global tokens", "task", "stock, ms", "Oarlock, ms", "times as fast")
    states = torch.randn(1, TOKENS, WIDTH, requires_grad=True)
    for kind in "longformer", "led":
        stock = stock_model(kind)
        models = stock, use_oarlock(copy.deepcopy(stock))
        for count, trains in (0, False), (1, False), (64, False), (1, True):
            is_global = torch.arange(TOKENS)[None] < count
            theirs, ours = (
                best_time(functools.partial(step, model, states, is_global, trains), 2)
                for model in models
            )
            times = f"{theirs * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{theirs / ours:.1f}"
            table.add_row(kind, str(count), "training" if trains else "inference", *times)
    Console().print(table)


if __name__ == "__main__":
    main()
