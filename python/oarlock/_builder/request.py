"""What a user asks to have built, checked."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Texts: TypeAlias = Iterable[PathLike] | None

LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "gpu"}
_LONGEST_NAME = 100


class Request(NamedTuple):
    """Its paths are absolute, so that none looks like a flag."""

    name: str
    sources: list[str]
    cxx_flags: list[str]
    gpu_flags: list[str]
    link_flags: list[str]
    include_paths: list[str]
    library_paths: list[str]


def language_of(source: str) -> str:
    return LANGUAGES[os.path.splitext(source)[1]]


def read_name(who: str, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{who}: name is {name!r}, but must be a string")
    if not name.isidentifier() or len(name.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"{who}: name is {name!r}, but must be an identifier, of up to {_LONGEST_NAME} bytes"
        )
    return name


def read_sources(who: str, sources: PathLike | Texts) -> list[str]:
    paths = read_paths(who, "sources", sources)
    if not paths:
        raise ValueError(f"{who}: sources is empty, but must name at least one file")
    for path in paths:
        if os.path.splitext(path)[1] not in LANGUAGES:
            raise ValueError(
                f"{who}: the source {path} must end in {', '.join(LANGUAGES)}; "
                "headers are found without being named"
            )
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{who}: the source {path} is not a file")
    return list({os.path.realpath(path): path for path in paths}.values())


def read_paths(who: str, name: str, paths: PathLike | Texts) -> list[str]:
    """One path may stand alone."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [absolute(os.path.expanduser(path)) for path in read_texts(who, name, several)]


def absolute(path: str) -> str:
    """Unlike abspath, it keeps "..", whose meaning depends on links."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def read_texts(who: str, name: str, values: Any) -> list[str]:
    if values is None:
        return []
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{who}: {name} is {values!r}, but must be a list of strings")
    texts = []
    for place, value in enumerate(values):
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{who}: {name}[{place}] is {value!r}, but must be a string")
        texts.append(os.fsdecode(value))
        if "\0" in texts[-1]:
            raise ValueError(f"{who}: {name}[{place}] is {value!r}, but must have no NUL in it")
    return texts
