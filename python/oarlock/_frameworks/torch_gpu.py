"""PyTorch's tensors on a GPU."""

from typing import Any

import torch

from oarlock._frameworks.gpus import Gpu


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):  # type: ignore[misc]
    """PyTorch's, which is also the MemoryError that every other call raises."""


class TorchGpu(Gpu):
    out_of_memory = OutOfMemoryError

    def __init__(self, place: torch.device) -> None:
        self._place = place
        kind = "hip" if torch.version.hip else "cuda"
        super().__init__(f"{kind}:{place.index or 0}", torch.cuda.current_stream(place).cuda_stream)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._place)

    def scalar(self, value: Any) -> torch.Tensor:
        return self.empty(value.dtype.name, ()).fill_(value.item())

    def reshaped(self, array: Any, shape: tuple[int, ...]) -> torch.Tensor:
        # Autograd would not let a view that an operator returns be changed in place.
        return array.resize_(shape)
