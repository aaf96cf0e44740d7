"""What every pickled object starts with."""

from collections.abc import Sequence
from typing import Any

from oarlock import _core


def read_state(who: str, state: Any, version: int, fields: Sequence[str]) -> list[Any]:
    """The values of `fields`, from a state in this version of its format."""
    if not isinstance(state, dict):
        raise ValueError(f"{who}: the stored data is damaged: it is a {type(state).__name__}")
    found = state.get("version")
    if not isinstance(found, int) or found != version:
        raise ValueError(
            f"{who}: the stored format is version {found}, "
            f"but Oarlock {_core.version()} reads version {version}"
        )
    if missing := [field for field in fields if field not in state]:
        raise ValueError(f"{who}: the stored data is damaged: it lacks {', '.join(missing)}")
    return [state[field] for field in fields]
