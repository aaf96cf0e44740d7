"""all-MiniLM-L6-v2 on a batch of texts of mixed lengths, against the stock model and ONNX Runtime.

Contenders are as in attention_contenders.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Timed = Callable[[], Any] | None

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
# The number of texts, the median of their words, and the spread of its logarithm.
BATCHES = {"passages": (32, 25, 1.0), "queries": (64, 7, 1.0), "no-padding": (8, 400, 0.0)}
NAMES = list(BATCHES)
_MOST_TOKENS = 256
_WEIGHTS_OF_LAYERS = 6 * 12 * 384**2


@dataclass
class Case:
    batch: Any

    @property
    def flops(self) -> int:
        """Those of the linear layers, on the real tokens."""
        return 2 * _WEIGHTS_OF_LAYERS * int(self.batch.attention_mask.sum())

    def texts(self) -> list[dict[str, Any]]:
        return [
            {name: own[row : row + 1, :length] for name, own in self.batch.items()}
            for row, length in enumerate(self.batch.attention_mask.sum(1).tolist())
        ]


def make_case(name: str) -> Case:
    from transformers import AutoTokenizer

    count, median, spread = BATCHES[name]
    words = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split()
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(np.log(median), spread, count).clip(3, 400).astype(int)
    texts = [
        " ".join(words[at:][:size])
        for at, size in zip(rng.integers(1000, size=count), sizes, strict=True)
    ]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    options = {"truncation": True, "max_length": _MOST_TOKENS, "return_tensors": "pt"}
    return Case(tokenizer(texts, padding=True, **options))


def is_right(case: Case, states: Any) -> bool:
    """Each text's states may be followed by those of its padding."""
    stock = _load()
    expected = [stock(**text)[0][0].numpy() for text in case.texts()]
    pairs = zip(states, expected, strict=True)
    return all(np.allclose(np.asarray(got)[: len(own)], own, atol=1e-3) for got, own in pairs)


def _load() -> Any:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(MODEL)


def oarlock(case: Case) -> Timed:
    from oarlock.torch import pack_linear
    from oarlock.transformers import use_oarlock

    model = pack_linear(use_oarlock(_load()))
    return lambda: model(**case.batch)[0]


def batched(case: Case) -> Timed:
    model = _load()
    return lambda: model(**case.batch)[0]


def singly(case: Case) -> Timed:
    model, texts = _load(), case.texts()
    return lambda: [model(**text)[0][0] for text in texts]


def onnxruntime(case: Case) -> Timed:
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession

    session = InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"))
    feeds = [{name: own.numpy() for name, own in text.items()} for text in case.texts()]
    return lambda: [session.run(None, feed)[0][0] for feed in feeds]


CONTENDERS: dict[str, Callable[[Case], Timed]] = {
    own.__name__: own for own in (oarlock, batched, singly, onnxruntime)
}
