"""A chat model's answer on Oarlock, with its speed and the stock model's. It needs transformers."""

import argparse
import time
from typing import Any, NamedTuple

import torch
import transformers

import oarlock.torch
import oarlock.transformers
from text_files import stop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = "int8_blocks", "bfloat16", "int16", "int8", "float"


class Speed(NamedTuple):
    first_token_seconds: float
    tokens_a_second: float


class Clock(transformers.TextStreamer):  # type: ignore[misc]
    """Notes when each token comes, and may print it."""

    def __init__(self, tokenizer: Any, prints: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.prints = prints
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.prints:
            super().on_finalized_text(text, stream_end)

    def speed(self) -> Speed:
        start, first, *rest = self.times
        return Speed(first - start, len(rest) / (rest[-1] - first))


def encode(tokenizer: Any, question: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(question, return_tensors="pt")
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def answer(model: Any, tokenizer: Any, question: str, tokens: int, prints: bool) -> Speed:
    prompt = encode(tokenizer, question)
    # A first call pays for reading the weights from their file.
    model.generate(**prompt, max_new_tokens=1)
    clock = Clock(tokenizer, prints)
    model.generate(
        **prompt, min_new_tokens=2, max_new_tokens=tokens, do_sample=False, streamer=clock
    )
    return clock.speed()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is an oarlock for?")
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--compute", default="int8_blocks", choices=MODES)
    parser.add_argument("--tokens", type=int, default=64, help="the most in the answer")
    options = parser.parse_args(arguments)
    if options.tokens < 2 or not options.question:
        parser.error("it needs a question, and --tokens must be at least 2")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        stop(f"cannot load {options.model}: {error}")
    needed = encode(tokenizer, options.question).input_ids.shape[1] + options.tokens
    if needed > (most := getattr(model.config, "max_position_embeddings", needed)):
        stop(f"the question and its answer may take {needed} tokens, but the model takes {most}")
    stock = answer(model, tokenizer, options.question, options.tokens, prints=False)

    oarlock.transformers.use_oarlock(model)
    oarlock.torch.pack_linear(model, options.compute)

    ours = answer(model, tokenizer, options.question, options.tokens, prints=True)
    for name, speed in (("stock", stock), ("oarlock", ours)):
        first = f"the first after {speed.first_token_seconds * 1e3:.0f} ms"
        print(f"{name:8} {speed.tokens_a_second:6.1f} tokens a second, and {first}")


if __name__ == "__main__":
    main()
