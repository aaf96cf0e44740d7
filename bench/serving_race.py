"""Causal attention as a served model calls it, in bfloat16 and with grouped-query attention.

Contenders are as in attention_contenders.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import oarlock as ol
from attention_cases import BACKWARD, Array
from attention_contenders import Timed, timed_in_torch


class Sizes(NamedTuple):
    new_tokens: int
    tokens: int
    heads: int
    key_heads: int
    head_size: int
    window: int | None = None


SIZES = {
    "prefill64": Sizes(2048, 2048, 8, 8, 64),
    "prefill128": Sizes(2048, 2048, 16, 4, 128),
    "window64": Sizes(4096, 4096, 8, 8, 64, window=512),
    "window128": Sizes(4096, 4096, 8, 4, 128, window=512),
    "decode": Sizes(1, 32_768, 32, 8, 128),
    "draft": Sizes(5, 16_384, 32, 8, 128),
}
NAMES = [*SIZES, "prefill64" + BACKWARD, "window128" + BACKWARD]


@dataclass
class Case:
    sizes: Sizes
    backward: bool
    pattern: ol.Pattern
    # PyTorch's tensors of bfloat16: q, k, v and grad.
    tensors: list[Any]

    @property
    def flops(self) -> int:
        products = 7 if self.backward else 2
        return 2 * products * self.pattern.nnz * self.sizes.heads * self.sizes.head_size

    @property
    def is_causal(self) -> bool:
        return self.sizes.new_tokens == self.sizes.tokens and self.sizes.window is None

    def folded(self, q: Any) -> tuple[Any, Array | None]:
        """q and its mask. Peers take few tokens faster if grouped heads are rows of one head."""
        times = self.sizes.heads // self.sizes.key_heads if self.sizes.new_tokens < 64 else 1
        q = q.reshape(1, self.sizes.heads // times, -1, self.sizes.head_size)
        needs_mask = not self.is_causal and self.sizes.new_tokens > 1
        return q, np.tile(self.pattern.to_mask(), (times, 1)) if needs_mask else None


def make_case(name: str) -> Case:
    import torch

    sizes = SIZES[name.removesuffix(BACKWARD)]
    of_queries, of_keys = (sizes.heads, sizes.new_tokens), (sizes.key_heads, sizes.tokens)
    torch.manual_seed(0)
    tensors = [
        torch.randn(1, *leading, sizes.head_size).bfloat16()
        for leading in (of_queries, of_keys, of_keys, of_queries)
    ]
    left = (sizes.window or sizes.tokens) - 1
    pattern = ol.Pattern.window((sizes.new_tokens, sizes.tokens), left)
    return Case(sizes, name.endswith(BACKWARD), pattern, tensors)


def is_right(case: Case, out: Any) -> bool:
    """Checks some rows of the last head in double precision."""
    import torch

    q, k, v = (x[0, -1].double() for x in case.tensors[:3])
    rows = np.linspace(0, len(q) - 1, 16).astype(int)
    hidden = torch.from_numpy(~case.pattern.to_mask()[rows])
    scores = (q[rows] @ k.T / q.shape[1] ** 0.5).masked_fill(hidden, -torch.inf)
    wanted = scores.softmax(1) @ v
    errors = torch.as_tensor(out).reshape(case.tensors[0].shape)[0, -1, rows] - wanted
    return bool((errors.norm(dim=1) <= 0.02 * wanted.norm(dim=1)).all())


def _in_torch(case: Case, attend: Callable[..., Any], widens: bool = False) -> Timed:
    tensors = [x.float() if widens else x for x in case.tensors]
    return timed_in_torch(attend, tensors, case.backward)


def oarlock(case: Case) -> Timed:
    return _in_torch(
        case, lambda q, k, v: ol.sparse_attention(q, k, v, case.pattern, compute="bfloat16")
    )


def float32(case: Case) -> Timed:
    """Oarlock on the same values in float32."""
    return _in_torch(case, lambda q, k, v: ol.sparse_attention(q, k, v, case.pattern), widens=True)


def sdpa(case: Case) -> Timed:
    import torch

    folded, mask = case.folded(case.tensors[0])
    options = {"is_causal": case.is_causal, "enable_gqa": True}
    flags = None if mask is None else torch.from_numpy(mask)

    def attend(q: Any, k: Any, v: Any) -> Any:
        own = q.reshape(folded.shape)
        out = torch.nn.functional.scaled_dot_product_attention(own, k, v, flags, **options)
        return out.reshape(q.shape)

    return _in_torch(case, attend)


def onnxruntime(case: Case) -> Timed:
    """GroupQueryAttention on a cache that it updates in place. On CPUs it has only float32."""
    import onnxruntime as ort
    from onnx import TensorProto, helper

    if case.backward:
        return None
    sizes, (q, k, v, _) = case.sizes, (x.float() for x in case.tensors)
    feed = {
        name: np.ascontiguousarray(x[:, :, -sizes.new_tokens :].transpose(1, 2).flatten(2).numpy())
        for name, x in zip("qkv", (q, k, v), strict=True)
    }
    feed |= {"cached_k": k.numpy(), "cached_v": v.numpy()}
    feed |= {"last": np.array([sizes.tokens - 1], np.int32)}
    feed |= {"total": np.array([sizes.tokens], np.int32)}
    node = helper.make_node(
        "GroupQueryAttention",
        list(feed),
        ["out", "next_k", "next_v"],
        domain="com.microsoft",
        num_heads=sizes.heads,
        kv_num_heads=sizes.key_heads,
        local_window_size=sizes.window or -1,
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in node.output]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, outputs),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    session = ort.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out")
    for name in "kv":
        binding.bind_ortvalue_output(f"next_{name}", values[f"cached_{name}"])

    def run(alive: object = (feed, values)) -> Any:
        session.run_with_iobinding(binding)
        out = binding.get_outputs()[0].numpy()
        return out.reshape(1, sizes.new_tokens, sizes.heads, -1).swapaxes(1, 2)

    return run


def openvino(case: Case) -> Timed:
    """Its fused kernel, in bfloat16 where the processor has that."""
    import openvino as ov
    import torch

    if case.backward:
        return None
    q, mask = case.folded(case.tensors[0])
    tensors = [q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in case.tensors[1:3])]
    if mask is not None:
        tensors.append(torch.from_numpy(np.where(mask, 0, -np.inf))[None, None].bfloat16())
    core = ov.Core()
    is_narrow = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    kind = ov.Type.bf16 if is_narrow else ov.Type.f32
    shapes = [[-1, x.shape[1], -1, x.shape[3]] for x in tensors[:3]] + [[-1, 1, -1, -1]]
    inputs = [ov.opset13.parameter(shape, kind) for shape in shapes[: len(tensors)]]
    model = ov.Model(
        [ov.opset13.scaled_dot_product_attention(*inputs, causal=case.is_causal)], inputs
    )
    settings = {"INFERENCE_PRECISION_HINT": kind}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    # NumPy has no bfloat16, so its bits travel as float16's.
    arrays = [(x.view(torch.float16) if is_narrow else x.float()).numpy() for x in tensors]
    for place, array in enumerate(arrays):
        request.set_input_tensor(place, ov.Tensor(array, ov.Shape(array.shape), kind))

    def run(alive: object = arrays) -> Any:
        request.infer(share_outputs=True)
        out = torch.from_numpy(request.get_output_tensor().data)
        return out.view(torch.bfloat16) if is_narrow else out

    return run


CONTENDERS = {each.__name__: each for each in (oarlock, sdpa, onnxruntime, openvino)}
AGAINST_FLOAT32 = {each.__name__: each for each in (oarlock, float32)}
