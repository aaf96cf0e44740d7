"""A call as a custom call in XLA's program, which then runs it with no Python."""

import base64
import contextlib
import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oarlock import _core
from oarlock._arrays.devices import find_device
from oarlock._builder.building import build
from oarlock._calls.definitions import find
from oarlock._frameworks.calls import Call
from oarlock._frameworks.outlines import Outline, plain_values
from oarlock._prepared.exported import from_bytes, to_bytes

TARGET = "oarlock"
# For each of JAX's platforms, XLA's name and ours.
PLATFORMS = {"cpu": ("cpu", "cpu"), "cuda": ("CUDA", "cuda"), "rocm": ("ROCM", "hip")}
# As in jax_shim.cc.
_MESSAGE_BYTES = 512

_count_holders = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int32)(
    _core.COUNT_HOLDERS_ADDRESS
)


@dataclass(eq=False)
class _Lease:
    """It keeps a call until XLA has compiled it, and the program then has a hold of its own.

    It poses as a callback, so that JAX stores no program whose token another process would lack.
    """

    prepared: _core.PreparedCall

    def __call__(self) -> None:
        pass


def lower(platform: str, context: Any, call: Call, *operands: Any) -> Any:
    """`call` has Outlines for arrays."""
    _register_target(platform)
    dtypes = [aval.dtype.name for aval in context.avals_out]
    custom_call = jax.ffi.ffi_lowering(TARGET)
    if context.module_context.lowering_parameters.for_export:
        return custom_call(context, *operands, call=_to_stored(call, dtypes))
    token, prepared = _prepare(call, dtypes)
    context.module_context.add_host_callback(_Lease(prepared))
    return custom_call(context, *operands, token=np.uint64(token))


def register_targets() -> None:
    """For the platforms that both JAX and Oarlock have here."""
    for platform in PLATFORMS:
        with contextlib.suppress(RuntimeError):
            jax.devices(platform)
            _register_target(platform)


def _prepare(call: Call, dtypes: list[str]) -> tuple[int, _core.PreparedCall]:
    token = int.from_bytes(os.urandom(7), "little")
    operator = call.definition.operator
    return token, _core.PreparedCall(operator, plain_values(call), call.unwanted, dtypes, token)


def _to_stored(call: Call, dtypes: list[str]) -> str:
    content = {
        "operator": call.definition.key,
        "inputs": dict(zip(call.definition.names, call.map(Outline._asdict).inputs, strict=False)),
        "attributes": {
            slot.name: value
            for slot, value in zip(call.definition.attributes, call.attributes, strict=True)
        },
        "unwanted": call.unwanted,
        "dtypes": dtypes,
    }
    return base64.b64encode(to_bytes(content)).decode()


def _from_stored(text: bytes) -> tuple[Call, list[str]]:
    """Arguments go by name, so a later version of the operator may have more."""
    content = from_bytes("jax.export", memoryview(base64.b64decode(text)))
    try:
        definition = find(key := content["operator"])
    except KeyError:
        raise ValueError(f"jax.export: the program calls {key}, which is not loaded") from None
    given = content["inputs"] | content["attributes"]
    if unknown := [x for x in given if x not in definition.names and given[x] is not None]:
        raise ValueError(f"{key}: the program passes {unknown[0]}, which this version lacks")
    values, count = [given.get(name) for name in definition.names], len(definition.inputs)
    call = Call(definition, values[:count], values[count:], tuple(content["unwanted"]))
    return call.map(lambda x: Outline(x["dtype"], tuple(x["shape"]))), content["dtypes"]


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _restore(text: int, size: int, message: int) -> int:
    """XLA calls it as it compiles an exported program. It gives a token with one hold, or 0."""
    try:
        token, _prepared = _prepare(*_from_stored(ctypes.string_at(text, size)))
    except Exception as error:
        said = str(error).encode()[: _MESSAGE_BYTES - 1]
        ctypes.memmove(message, said, len(said))
        return 0
    _count_holders(token, 1)
    return token


@functools.cache
def _register_target(platform: str) -> None:
    in_xla, device = PLATFORMS[platform]
    find_device("oarlock", device)
    source = Path(__file__).with_name("jax_shim.cc")
    path = build("jax_shim", [source], extra_include_paths=[jax.ffi.include_dir()])
    shim = ctypes.CDLL(path)
    shim.oarlock_connect(ctypes.c_void_p(_core.RUN_PREPARED_ADDRESS), _count_holders, _restore)
    handler = jax.ffi.pycapsule(getattr(shim, f"oarlock_on_{device}"))
    stages = {"instantiate": handler, "execute": handler}
    jax.ffi.register_ffi_target(TARGET, stages, platform=in_xla)
