"""A call as a custom call in XLA's program, which then runs it with no Python."""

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
from oarlock._frameworks.calls import Call
from oarlock._frameworks.outlines import plain_values

_TARGET = "oarlock"
# For each of JAX's platforms, XLA's name and ours.
PLATFORMS = {"cpu": ("cpu", "cpu"), "cuda": ("CUDA", "cuda"), "rocm": ("ROCM", "hip")}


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
    token = int.from_bytes(os.urandom(7), "little")
    dtypes = [aval.dtype.name for aval in context.avals_out]
    prepared = _core.PreparedCall(
        call.definition.operator, plain_values(call), call.unwanted, dtypes, token
    )
    context.module_context.add_host_callback(_Lease(prepared))
    return jax.ffi.ffi_lowering(_TARGET)(context, *operands, token=np.uint64(token))


@functools.cache
def _register_target(platform: str) -> None:
    in_xla, device = PLATFORMS[platform]
    find_device("oarlock", device)
    source = Path(__file__).with_name("jax_shim.cc")
    path = build("jax_shim", [source], extra_include_paths=[jax.ffi.include_dir()])
    shim = ctypes.CDLL(path)
    addresses = _core.RUN_PREPARED_ADDRESS, _core.COUNT_HOLDERS_ADDRESS
    shim.oarlock_connect(*map(ctypes.c_void_p, addresses))
    handler = jax.ffi.pycapsule(getattr(shim, f"oarlock_on_{device}"))
    stages = {"instantiate": handler, "execute": handler}
    jax.ffi.register_ffi_target(_TARGET, stages, platform=in_xla)
