"""The inputs of a link. Linkers differ in what they list, so the flags are followed too."""

import os
import re

from oarlock._builder.flags import Flags, split
from oarlock._builder.inputs import Inputs

_LIBRARY_FILES = "lib{}.so", "lib{}.a", "lib{}.dylib", "lib{}.tbd", "lib{}.dll.a", "{}.lib"
_USUAL_FOLDERS = "/usr/local/lib64", "/usr/local/lib", "/usr/lib64", "/usr/lib"
_SCRIPT_COMMAND = re.compile(
    r"\b(INPUT|GROUP|STARTUP|SEARCH_DIR)\s*\(((?:[^()]|\([^()]*\))*)\)|\bINCLUDE\s+(\S+)"
)
_THIN_ARCHIVE = b"!<thin>\n"


def read_trace(output: str) -> tuple[list[str], str]:
    """The files that the linker's -t lists, and the rest of its output."""
    files, messages = [], []
    for line in output.split("\n"):
        # An archive's member is written "archive(member)", or "(archive)member".
        forms = line, line.rpartition("(")[0], line[1:].rpartition(")")[0]
        if path := next(filter(os.path.isfile, forms), None):
            files.append(path)
        else:
            messages.append(line)
    return files, "\n".join(messages)


class LinkInputs(Inputs):
    """The libraries and scripts, and every place where a new one would come before them."""

    def __init__(self, traced: list[str], flags: Flags) -> None:
        super().__init__()
        self._folders = {"", *_USUAL_FOLDERS, *map(os.path.dirname, traced)}
        self._folders.update(flags.values("-L", "--library-path", "/LIBPATH:", "-B"))
        for variable in ("LIBRARY_PATH", "LIB"):
            self._folders.update(os.environ.get(variable, "").split(os.pathsep))
        self._names = {*flags.response_files, *flags.names(), *flags.values("-T")}
        for name in flags.values("-l", "--library"):
            self._add_library(name)

        waiting = set(traced) | self._named_files()
        while waiting:
            self.read |= waiting
            for path in waiting:
                self._follow(path)
            waiting = self._named_files() - self.read
        # Those that the compiler adds.
        for name in map(os.path.basename, traced):
            stem, suffix = os.path.splitext(name)
            for each in (".so", ".a") if suffix in (".so", ".a") else (suffix,):
                self.find(self._folders - {""}, stem + each)

    def _named_files(self) -> set[str]:
        return {path for name in self._names for path in self.find(self._folders, name)}

    def _add_library(self, name: str) -> None:
        is_exact = name.startswith(":")
        self._names.update([name[1:]] if is_exact else [x.format(name) for x in _LIBRARY_FILES])

    def _follow(self, path: str) -> None:
        """A thin archive and a linker script stand for other files."""
        try:
            with open(path, "rb") as file:
                start = file.read(512)
                is_thin = start.startswith(_THIN_ARCHIVE)
                if not is_thin and (b"\0" in start or start.startswith(b"!<arch>")):
                    return
                text = (start + file.read()).decode(errors="surrogateescape")
        except OSError:  # Its record will be refused.
            return
        if is_thin:
            table = re.search(r"(?s)// +\d+ *`\n(.*)", text)
            for member in re.findall(r"(?m)^(.+)/$", table[1] if table else ""):
                self._names.add(os.path.join(os.path.dirname(os.path.abspath(path)), member))
            return
        for command, items, included in _SCRIPT_COMMAND.findall(re.sub(r"(?s)/\*.*?\*/", "", text)):
            self._folders.add(os.path.dirname(path))
            for word in split(re.sub(r"AS_NEEDED|[(),]", " ", items or included)):
                if command == "SEARCH_DIR":
                    self._folders.add(word.removeprefix("="))
                elif word.startswith("-l"):
                    self._add_library(word[2:])
                else:
                    self._names.add(word)
