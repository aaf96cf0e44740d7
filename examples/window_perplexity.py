"""What a window does to a language model that was not trained with one. It needs transformers."""

import argparse
from pathlib import Path

import torch
import transformers

from oarlock.transformers import use_oarlock
from text_files import read_text, stop

MODEL = "distilbert/distilgpt2"


@torch.no_grad()  # type: ignore[untyped-decorator]
def perplexity(model: transformers.PreTrainedModel, tokens: torch.Tensor) -> float:
    pieces = [x for x in tokens.split(model.config.max_position_embeddings) if len(x) > 1]
    total = sum(model(x[None], labels=x[None]).loss * (len(x) - 1) for x in pieces)
    return float(torch.exp(total / sum(len(x) - 1 for x in pieces)))


def compare(text: str, name: str, sizes: list[int]) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2:
        stop(f"the text has {len(tokens)} tokens, but perplexity needs at least 2")
    model = use_oarlock(transformers.AutoModelForCausalLM.from_pretrained(name))
    results = {"its own mask": perplexity(model, tokens)}
    for size in sizes:
        for first in (0, 4):
            use_oarlock(model, window=size - 1, first_tokens=first)
            results[f"window of {size}, and the first {first}"] = perplexity(model, tokens)
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text in UTF-8")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, nargs="+", default=[512, 256, 64])
    options = parser.parse_args(arguments)
    if min(options.windows) < 1:
        parser.error("--windows must be at least 1")
    text = read_text(options.file)
    try:
        results = compare(text, options.model, options.windows)
    except OSError as error:
        stop(f"cannot load {options.model}: {error}")
    except NotImplementedError as error:
        stop(str(error))
    for name, value in results.items():
        print(f"{name:36} {value:8.2f}")


if __name__ == "__main__":
    main()
