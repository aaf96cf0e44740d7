"""Keeping users' text away from the shell that nvcc and hipcc run their own commands in.

Both would run the `$(...)` in a file's name. So they see only a file that includes the source,
links with plain names in place of other folders, and a header for any macro that is not plain.
"""

import os
import re
import sys
from pathlib import Path

from oarlock._builder.request import absolute

_PLAIN = re.compile(r"[\w%+=:./-]+", re.ASCII)
_FOLDER_FLAGS = ("-I", "-isystem")


class Stage:
    """One compilation's files, in an empty folder that has a plain name."""

    def __init__(self, who: str, folder: Path, source: str) -> None:
        if sys.platform != "win32" and not _PLAIN.fullmatch(str(folder)):
            raise ValueError(
                f"{who}: TMPDIR is {str(folder.parent)!r}, but for a .cu source it must have no "
                "spaces or symbols, since the compiler hands it to a shell"
            )
        self._who = who
        self._folder = folder
        self._macros = folder / "macros.h"
        self.source = str(folder / "source.cu")
        self._originals = {self.source: source}
        # A copy would look for the source's "headers" here, and for its "../headers" in TMPDIR.
        parent, name = os.path.split(source)
        Path(self.source).write_bytes(os.fsencode(self._include(self._link(parent), name)))

    def flags(self, flags: list[str]) -> list[str]:
        safe = []
        macros = []
        rest = iter(flags)
        for flag in rest:
            kind = next((each for each in ("-D", *_FOLDER_FLAGS) if flag.startswith(each)), None)
            if kind is None:
                safe.append(self._require_plain(flag))
                continue
            value = flag.removeprefix(kind).removeprefix("=") or next(rest, "")
            if kind in _FOLDER_FLAGS:
                safe += [kind, self._link(value)] if kind != "-I" else [kind + self._link(value)]
            elif _PLAIN.fullmatch(value):
                safe.append(kind + value)
            else:
                name, has_value, text = value.partition("\n")[0].partition("=")
                macros.append(f"#define {name} {text if has_value else 1}\n\n")
        self._macros.write_bytes(os.fsencode("".join(macros)))
        return [*safe, "-include", str(self._macros)]

    def restore(self, text: str) -> str:
        """With the user's paths in place of ours."""
        ours = "|".join(map(re.escape, self._originals))
        return re.sub(ours, lambda found: self._originals[found[0]], text)

    def headers(self, dependencies: list[str]) -> list[str]:
        """Those that are neither ours nor the source, whose name nvcc cuts short at a quote."""
        parent, name = os.path.split(self._originals[self.source])
        source = os.path.join(parent, name.partition('"')[0]).rstrip()
        paths = (path for path in map(self.restore, dependencies) if path.rstrip() != source)
        return [path for path in paths if not path.startswith(str(self._folder))]

    def _include(self, folder: str, name: str) -> str:
        for first, last in ('""', "<>"):
            if not {last, "\n", "\r"} & set(name):
                return f"#include {first}{os.path.join(folder, name)}{last}\n"
        raise ValueError(
            f"{self._who}: a source is named {name!r}, but a .cu file's name must have no line "
            'break, and not both " and >'
        )

    def _link(self, folder: str) -> str:
        # Windows lets few users make links, and has no such shell.
        if sys.platform == "win32" or _PLAIN.fullmatch(folder):
            return folder
        link = self._folder / f"{len(self._originals)}.link"
        link.symlink_to(absolute(folder))
        self._originals[str(link)] = folder
        return str(link)

    def _require_plain(self, flag: str) -> str:
        # Commas and brackets are how lists are written for nvcc.
        if _PLAIN.fullmatch(re.sub(r"[][,]", "", flag)):
            return flag
        raise ValueError(
            f"{self._who}: extra_cuda_cflags has {flag!r}, but only -D and -I may have spaces or "
            "symbols, since the compiler hands its flags to a shell"
        )
