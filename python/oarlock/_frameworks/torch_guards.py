"""Small custom operators that keep a gradient right, in forms that a compiler does not remove."""

from typing import Any

import torch

from oarlock._frameworks.torch_schema import LIBRARY, define


def _refuse_unless_zero(grad: torch.Tensor, message: str) -> torch.Tensor:
    if grad.any():
        raise NotImplementedError(message)
    return _false(grad, message)


def _false(grad: torch.Tensor, message: str) -> torch.Tensor:
    return grad.new_zeros((), dtype=torch.bool)


def _map_refusal(info: Any, in_dims: Any, grad: torch.Tensor, message: str) -> tuple[Any, None]:
    return refuse_unless_zero(grad, message), None


def _seeds(empty: torch.Tensor) -> torch.Tensor:
    return torch.randint(2**62, empty.shape[:-1], device=empty.device)


def _map_seeds(info: Any, in_dims: Any, empty: torch.Tensor) -> tuple[Any, int]:
    return draw_seeds(empty.movedim(in_dims[0], 0)), 0


# A compiled program passes zeros for the outputs that the loss does not use, so only the values
# tell. It returns False, to be added to whatever must wait for the check.
refuse_unless_zero = define(
    "refuse_unless_zero(Tensor grad, str message) -> Tensor", _refuse_unless_zero, _false
)
torch.library.register_vmap(refuse_unless_zero, _map_refusal, lib=LIBRARY)

# A compiler would save the original of a plain clone.
snapshot = define("snapshot(Tensor x) -> Tensor", torch.clone, torch.empty_like)

# One for each item of an empty [..., 0]. Inductor would rewrite a plain draw, and lose its marks.
draw_seeds = define(
    "draw_seeds(Tensor empty) -> Tensor", _seeds, _seeds, torch.Tag.nondeterministic_seeded
)
torch.library.register_vmap(draw_seeds, _map_seeds, lib=LIBRARY)
