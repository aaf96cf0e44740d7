"""The heads that read an encoder's states at padding, which would otherwise be zeros there."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from transformers.loss.loss_utils import ForQuestionAnsweringLoss

from oarlock.transformers._padding import (
    ENCODERS,
    READS_FIRST,
    real_tokens,
    run_without_padding,
    wants_tuple,
)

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
    """It reads the first position, which may be padding."""
    return forward(model, **given | {READS_FIRST: True})


def _answer(model: Any, forward: Forward, given: dict[str, Any]) -> Any:
    """Its softmax runs along the text, so padding is taken out of that, as for a text alone."""
    if (is_real := real_tokens(model, given)) is None:
        return forward(model, **given)
    labels = [given.pop(name, None) for name in ("start_positions", "end_positions")]
    outputs = forward(model, **given | {"return_dict": True})
    logits = {
        name: outputs[name].masked_fill(~is_real, torch.finfo(outputs[name].dtype).min)
        for name in ("start_logits", "end_logits")
    }
    # A label in the padding is past the end of its text, which the loss ignores.
    labels = [own if own is None else _ignoring_padding(own, is_real) for own in labels]
    loss = ForQuestionAnsweringLoss(*logits.values(), *labels)
    outputs = type(outputs)(**dict(outputs) | logits | {"loss": loss})
    return outputs.to_tuple() if wants_tuple(model, given) else outputs


def _ignoring_padding(labels: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    places, length = labels.to(is_real.device).reshape(-1, 1), is_real.shape[1]
    return places.where(is_real.gather(1, places.clamp(0, length - 1)), length)


_HEADS: dict[str, Runner] = {
    "SequenceClassification": _classify,
    "MultipleChoice": _classify,
    "QuestionAnswering": _answer,
}
