"""How far a call raises the process's resident memory. For Linux."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROCESS = Path("/proc/self")


def mebibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", (PROCESS / "status").read_text())[0]) >> 10


def with_peak(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the rise in MiB."""
    (PROCESS / "clear_refs").write_text("5")  # The peak starts again from here.
    before = mebibytes("VmRSS")
    result = call()
    return result, mebibytes("VmHWM") - before
