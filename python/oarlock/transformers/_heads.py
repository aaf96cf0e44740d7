"""The heads that read an encoder's states at padding, which would otherwise be zeros there."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from transformers.loss.loss_utils import ForQuestionAnsweringLoss

from oarlock.transformers._padding import (
    ENCODERS,
    READS,
    real_tokens,
    run_without_padding,
    wants_tuple,
)

# A logit with no weight, which still leaves a smoothed loss finite.
_NO_ANSWER = -1e4

Forward: TypeAlias = Callable[..., Any]
Runner: TypeAlias = Callable[[Any, Forward, dict[str, Any]], Any]


def runner_for(kind: type) -> Runner | None:
    """What calls that class's `forward` in a switched model, with all the arguments by name."""
    if not kind.__module__.startswith("transformers.models."):
        return None
    if kind.__name__ in ENCODERS:
        return run_without_padding
    family, _, head = kind.__name__.partition("For")
    return _HEADS.get(head) if f"{family}Model" in ENCODERS else None


def _classify(model: Any, forward: Forward, given: dict[str, Any]) -> Any:
    """It reads the first position, which may be padding. ELECTRA can be set to read others."""
    reads = "first" if getattr(model.config, "summary_type", "first") == "first" else "all"
    return forward(model, **given | {READS: reads})


def _answer(model: Any, forward: Forward, given: dict[str, Any]) -> Any:
    """Its softmax runs along the text, so padding is taken out of that, as for a text alone."""
    if (is_real := real_tokens(model, given)) is None:
        return forward(model, **given)
    labels = [given.pop(name, None) for name in ("start_positions", "end_positions")]
    outputs = forward(model, **given | {"return_dict": True})
    logits = {
        name: outputs[name].masked_fill(~is_real, _NO_ANSWER)
        for name in ("start_logits", "end_logits")
    }
    labels = [own if own is None else _within_texts(own, is_real) for own in labels]
    # The others ignore the trainer's count of items.
    count = given.get("num_items_in_batch") if model.config.model_type == "modernbert" else None
    loss = ForQuestionAnsweringLoss(*logits.values(), *labels, num_items_in_batch=count)
    outputs = type(outputs)(**dict(outputs) | logits | {"loss": loss})
    return outputs.to_tuple() if wants_tuple(model, given) else outputs


def _within_texts(labels: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """One before its text, as 0 for no answer, is the first token. The loss ignores one past it."""
    firsts, length = is_real.byte().argmax(1, keepdim=True), is_real.shape[1]
    places = labels.to(is_real.device).reshape(-1, 1).maximum(firsts)
    return places.where(is_real.gather(1, places.clamp(0, length - 1)), length)


_HEADS: dict[str, Runner] = {
    "SequenceClassification": _classify,
    "MultipleChoice": _classify,
    "QuestionAnswering": _answer,
}
