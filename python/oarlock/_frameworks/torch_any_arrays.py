"""Element-wise calls with a sparse operand or with `out`, which PyTorch runs only eagerly."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oarlock._any_arrays import evaluate
from oarlock._arrays import without_repeats
from oarlock._definitions import find
from oarlock._frameworks.gradients import refuse_gradient
from oarlock._frameworks.torch_gpu import TorchGpu
from oarlock._frameworks.torch_kernels import (
    autocast_device,
    gpu_of,
    is_transformed,
    threads,
    to_capsule,
)
from oarlock._parts import Parts
from oarlock._scalars import NUMBERS
from oarlock._sparse import is_sparse
from oarlock._torch_sparse import has_coordinates, to_torch, torch_parts, torch_tensors
from oarlock._torch_values import (
    has_tangent,
    is_dense_tensor,
    is_tracing,
    is_wrapper,
    readable,
    refuse_freed,
    resolved,
)
from oarlock._untraced import untraced

_NAMES = "a", "b", "grad"
_HALVES = torch.float16, torch.bfloat16


@untraced
def combine(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if is_tracing():
        raise NotImplementedError(
            f"{key}: the call is being traced, but with out or a sparse operand it must be eager"
        )
    if autocast_device(operands):
        operands = [x.float() if getattr(x, "dtype", None) in _HALVES else x for x in operands]
    named = {**dict(zip(_NAMES, operands, strict=False)), "out": out}
    tensors = {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}
    for name, tensor in tensors.items() if is_transformed() else ():
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or has_tangent(tensor):
            raise NotImplementedError(
                f"{key}: {name} is under torch.func or forward-mode derivatives, "
                "but those take only dense operands, and no out"
            )
    variable = next((name for name, x in tensors.items() if x.requires_grad), None)
    if variable is None or not torch.is_grad_enabled():
        results = _evaluate(key, operands, out)
        if "out" in tensors:
            torch.autograd.graph.increment_version(out)
        return results
    if out is not None:
        raise ValueError(f"{key}: {variable} requires grad, but with out there is no gradient")
    for name, value in named.items():
        if name not in tensors and is_sparse(value):
            raise TypeError(
                f"{key}: {name} is a {type(value).__name__}, but must be a sparse tensor of "
                f"PyTorch's, as {variable} requires grad"
            )
    outputs: tuple[Any, ...] = SparseOperator.apply(key, *operands)
    return outputs


def _evaluate(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    *inputs, target = [x.detach() if isinstance(x, torch.Tensor) else x for x in (*operands, out)]
    inputs = [_readable(key, name, x) for name, x in zip(_NAMES, inputs, strict=False)]
    if _is_plain(target):
        refuse_freed(key, "out", target)
    gpu = gpu_of([*inputs, target])
    if gpu is None:
        if _is_plain(target):
            target = target.numpy()  # Before 2.2.5, what NumPy takes by DLPack is read-only.
        results = evaluate(key, inputs, target, threads())
    else:
        results = _evaluate_on(TorchGpu(gpu), key, inputs, target)
    if out is not None:
        return (out,)
    return tuple(x if is_sparse(x) else torch.as_tensor(x, device=gpu or "cpu") for x in results)


def _readable(who: str, name: str, value: Any) -> Any:
    if is_dense_tensor(value):
        return readable(who, name, value)
    return resolved(value) if isinstance(value, torch.Tensor) else value


def _is_view(tensor: torch.Tensor) -> bool:
    """Whether what is written to its memory would not become its values."""
    return bool(
        tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor() or is_wrapper(tensor)
    )


def _is_plain(value: Any) -> bool:
    return (
        is_dense_tensor(value) and value.is_cpu and not (_is_view(value) or value.dtype in _HALVES)
    )


def _evaluate_on(gpu: TorchGpu, key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    def export(who: str, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_cuda:
            raise gpu.refuse(who, name, value)
        if name == "out" and (has_coordinates(value) or _is_view(value)):
            raise TypeError(f"{who}: out is COO or a lazy view, but must be written where it lies")
        if name == "out":
            written = torch_tensors(who, name, value)[-1] if is_sparse(value) else value
            if written.data_ptr() % written.itemsize:
                raise ValueError(f"{who}: out is misaligned, but must be a plain array")
        if not is_sparse(value):
            return to_capsule(value)
        if has_coordinates(value) and value.ndim == 2:
            value = _compressed(who, name, value)
        storage, *tensors = torch_tensors(who, name, value)
        offsets, indices, values = map(to_capsule, tensors)
        return Parts(storage, offsets, indices, values, tuple(value.shape))

    results = gpu.evaluate(key, operands, out, export)
    # A gradient has its own operand's layout.
    models = [[x] for x in operands] if len(results) > 1 else [list(filter(is_sparse, operands))]
    return tuple(
        to_torch(x, own) if isinstance(x, Parts) else x
        for x, own in zip(results, models, strict=False)
    )


def _compressed(who: str, name: str, matrix: torch.Tensor) -> torch.Tensor:
    """PyTorch would fold an index that is out of range into another cell."""
    rows, columns = matrix._indices()
    height, width = matrix.shape
    if ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).any():
        torch_parts(who, name, matrix.cpu())  # It raises, in the CPU's words.
    return matrix.to_sparse_csr()


def _copy(constant: Any) -> Any:
    if type(constant) in NUMBERS or isinstance(constant, np.generic):
        return constant
    array = np.asarray(constant)
    return np.broadcast_to(without_repeats(array).copy(), array.shape)


class SparseOperator(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, key: str, *operands: Any) -> tuple[Any, ...]:
        results = _evaluate(key, operands, None)
        ctx.key = key
        # Autograd would not notice if an array or a list were filled again.
        ctx.constants = [None if isinstance(x, torch.Tensor) else _copy(x) for x in operands]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in operands))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[1:]
        backward = find(ctx.key).backward
        if backward is None:
            refuse_gradient(ctx.key, next(itertools.compress(_NAMES, wanted)))
        saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
        operands = [constant if tensor is None else tensor for tensor, constant in saved]
        gradients = combine(backward.key, (*operands, *grads), None)
        return None, *(x if own else None for x, own in zip(gradients, wanted, strict=True))
