"""A pass through a model, and its replay by gradient checkpointing.

Autograd numbers its nodes in the order of their making. So the node that is running tells a replay
when its forward pass ran, and hence whether the pattern has changed since.
"""

from typing import Any

import torch

from oarlock._libraries import torch_private as private


class Pass:
    """What the layers share while a model runs once."""

    def __init__(self) -> None:
        node = private.running_node()
        self.replayed_node: int | None = None if node is None else private.number_of_node(node)
        # A reentrant checkpoint makes its node first, and then runs with every derivative off.
        is_reentrant = not (private.is_forward_grad_on() or torch.is_inference_mode_enabled())
        self.first_node: int = private.number_of_next_node() - is_reentrant
        self.may_be_replayed: bool = is_reentrant or torch.is_grad_enabled()
        # For each Choice, its patterns by shape, and what it has made of each mask.
        self.made: dict[Any, Any] = {}
        self.narrowed: dict[Any, Any] = {}


class Era:
    """The passes for which something has stayed the same."""

    def __init__(self, first_node: int | None = None) -> None:
        self._first_node = first_node

    def __reduce__(self) -> tuple[object, ...]:
        return Era, ()

    def admit(self, current: Pass, what_changed: str) -> None:
        """Count a forward pass in, or refuse the replay of one from before."""
        first = self._first_node
        if current.replayed_node is None:
            # Each thread has numbers of its own, so a later pass may have lower ones.
            if first is None or current.first_node < first:
                self._first_node = current.first_node
        elif first is None or current.replayed_node < first:
            raise RuntimeError(
                f"use_pattern: {what_changed} since the forward pass that gradient checkpointing "
                "must now repeat: call backward() before the pattern changes"
            )
