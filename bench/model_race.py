"""Whole models of transformers, on PyTorch's attention (sdpa) and on ours, in turns.

Our SmolLM2 also has its linear layers packed in int8_blocks.
"""

import argparse
import copy
import functools
import operator
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table

import oarlock.torch
import oarlock.transformers

GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODED_TOKENS = 16


def make_model(name: str) -> Any:
    if name == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    if name == "SmolLM2":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="bfloat16")
    if name == "MiniLM":
        return transformers.AutoModel.from_pretrained(MINILM)
    config = transformers.MistralConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=512 if name == "windowed" else None,
    )
    return transformers.MistralForCausalLM(config).eval()


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()  # type: ignore[untyped-decorator]
def prefill(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> float:
    last_logits = {"logits_to_keep": 1} if model.can_generate() else {}
    return timed(lambda: model(ids, attention_mask=mask, **last_logits))


@torch.no_grad()  # type: ignore[untyped-decorator]
def decode(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> float:
    cache = model(ids, attention_mask=mask, logits_to_keep=1).cache
    times = []
    for _ in range(DECODED_TOKENS):
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        step = functools.partial(model, ids[:, -1:], attention_mask=mask, cache=cache)
        times.append(timed(step))
    return median(times)


def train(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> float:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)

    def step() -> None:
        model(ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step)


class Case(NamedTuple):
    model: str
    task: Callable[[Any, torch.Tensor, torch.Tensor], float]
    lengths: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.model}-{self.task.__name__}-{len(self.lengths)}x{max(self.lengths)}"


CASES = [
    Case("distilgpt2", prefill, (16,)),
    Case("distilgpt2", prefill, (1000,)),
    Case("distilgpt2", prefill, (256, 200, 100, 30)),
    Case("distilgpt2", decode, (16,)),
    Case("distilgpt2", decode, (1000,)),
    Case("distilgpt2", decode, (256, 200, 100, 30)),
    Case("MiniLM", prefill, (12,)),
    Case("MiniLM", prefill, (512,)),
    Case("MiniLM", prefill, tuple(range(128, 0, -8))),
    Case("SmolLM2", prefill, (4096,)),
    Case("SmolLM2", decode, (16,)),
    Case("SmolLM2", decode, (4096,)),
    Case("causal", prefill, (4096,)),
    Case("causal", decode, (16,)),
    Case("causal", decode, (4096,)),
    Case("windowed", decode, (1024,)),
    Case("windowed", prefill, (16384,)),
    Case("windowed", train, (16384,)),
]


def measure(case: Case, seconds: float) -> tuple[float, float, float]:
    """The median time of sdpa, ours, and the median ratio of a turn, which drifts less."""
    model, length = make_model(case.model), max(case.lengths)
    ids = torch.randint(1000, (len(case.lengths), length))
    mask = (torch.arange(length).flip(0) < torch.tensor(case.lengths)[:, None]).long()
    switched = oarlock.transformers.use_oarlock(copy.deepcopy(model))
    if case.model == "SmolLM2":
        oarlock.torch.pack_linear(switched, "int8_blocks")
    models = {"sdpa": model, "oarlock": switched}
    times: dict[str, list[float]] = {"sdpa": [], "oarlock": []}
    deadline = time.perf_counter() + seconds
    while len(times["sdpa"]) < 3 or time.perf_counter() < deadline:
        for attention, own in times.items():
            own.append(case.task(models[attention], ids, mask))
    theirs, ours = times.values()
    return median(theirs), median(ours), median(map(operator.truediv, theirs, ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", metavar="TEXT", help="those with this in the name")
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    table = Table("model-task-batch", "sdpa, ms", "oarlock, ms", "times as fast", box=None)
    for case in CASES:
        if options.cases in case.name:
            theirs, ours, ratio = measure(case, options.seconds)
            cells = f"{theirs * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{ratio:.2f}"
            table.add_row(case.name, *cells)
    Console(highlight=False).print(table)


if __name__ == "__main__":
    main()
