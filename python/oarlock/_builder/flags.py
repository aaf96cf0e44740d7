"""Reading users' flags as the tools behind the compiler will."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from oarlock._builder.inputs import read_text

_PASSED_ON = re.compile(r"-W[alp],|-X(compiler|linker|assembler|preprocessor|clang)(=|$)|/clang:")
_OPTIONS_FILE = re.compile(r"(--options-file|-optf)(=|$)")
# Their values are no inputs, though they may be the names of files.
_NO_INPUTS = re.compile(
    r"-[DUIL]|-(isystem|iquote|idirafter|rpath)|-M[FJQT]|--?(Map|dependency-file|out-implib|output-def|soname)"
    r"|-f(opt-info|dump|optimization-record|profile-generate)"
)


class Flags(NamedTuple):
    """With response files and lists such as -Wl,a,b spelled out."""

    words: list[str]
    response_files: list[str]

    def values(self, *options: str) -> list[str]:
        """Those of options such as -I, whether they are joined to it or follow it."""
        return [
            word.removeprefix(option).removeprefix("=") or following
            for word, following in zip(self.words, [*self.words[1:], ""], strict=False)
            for option in options
            if word.startswith(option)
        ]

    def names(self) -> list[str]:
        """All that may name a file to read: what is no option, and what follows an option's =."""
        names = []
        for before, word in zip(["", *self.words], self.words, strict=False):
            if not _NO_INPUTS.match(word) and not _NO_INPUTS.fullmatch(before):
                names.append(word.partition("=")[2] if word.startswith("-") else word)
        return list(filter(None, names))


def read_flags(flags: Iterable[str]) -> Flags:
    read = Flags([], [])
    waiting = list(flags)[::-1]
    while waiting:
        word = waiting.pop()
        if prefix := _PASSED_ON.match(word):
            waiting += filter(None, word[prefix.end() :].split(",")[::-1])
        elif prefix := _OPTIONS_FILE.match(word):
            files = word[prefix.end() :] or (waiting.pop() if waiting else "")
            waiting += [f"@{file}" for file in files.split(",")]
        elif not word.startswith("@"):
            read.words.append(word)
        elif word[1:] not in read.response_files:
            read.response_files.append(word[1:])
            waiting += split(read_text(word[1:]))[::-1]
    return read


def split(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:  # The tools let a quote run to the end.
        return text.split()
