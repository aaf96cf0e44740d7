"""The inputs of one compilation. Compilers list what they read, but not what they looked for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from oarlock._builder.flags import Flags
from oarlock._builder.inputs import Inputs, read_text
from oarlock._core import BuildError

_NAME = r'"([^"\n]+)"|<([^>\n]+)>'
_INCLUDE = re.compile(rf"#[ \t]*(?:include_next|include|import|embed)\b[ \t]*(?:{_NAME})?")
_CONDITION_OR_MACRO = re.compile(r"#[ \t]*(?:(?:el)?if\b|define[ \t]+(\w+)(\([^)\n]*\))?)(.*)")
_TESTS = "__has_include", "__has_include_next", "__has_embed"
_ASSEMBLER_INCLUDE = re.compile(r'\.(?:incbin|include)(?:\s|\\t)*\\"((?:(?!\\").)+)\\"')
_SEARCH_LINE = re.compile(
    r'clang -cc1 version .*|ignoring nonexistent directory "(.*)"|ignoring duplicate directory .*'
    r"|  as it is a non-system directory .*|#(?:include|embed) .* search starts here:"
    r"|End of (?:#embed )?search list\."
)
_FOLDER_OPTIONS = "-I", "-isystem", "-iquote", "-idirafter", "/I", "--include-path"
_FORCING_OPTIONS = "-include", "--include", "-imacros", "--pre-include", "/FI"


def read_report(output: str) -> tuple[list[str], list[str], str]:
    """The headers that -H lists, the folders that the preprocessor's -v does, and the rest."""
    headers, folders, messages = set(), [], []
    is_searching = is_advising = False
    for line in output.split("\n"):
        is_advising &= line in headers or os.path.isfile(line) or bool(re.fullmatch(r"/\S+", line))
        if header := re.fullmatch(r"(?:\.+|\.*[!x]) (.+)", line):
            # Clang escapes a name as it would a string.
            headers |= {header[1], re.sub(r"\\(.)", r"\1", header[1])}
        elif found := _SEARCH_LINE.fullmatch(line):
            is_searching = line.startswith("#")
            folders += [found[1]] if found[1] else []
        elif is_searching:
            folders.append(line[1:].removesuffix(" (framework directory)"))
        elif line == "Multiple include guards may be useful for:":
            is_advising = True
        elif not is_advising:
            messages.append(line)
    return list(filter(os.path.isfile, headers)), folders, "\n".join(messages)


def read_depfile(who: str, depfile: Path) -> list[str]:
    """From its first rule, in which Make's escapes stand for spaces, # and $."""
    if not depfile.exists():
        raise BuildError(
            f"{who}: the compiler made no list of headers; it must take GCC's flags, "
            "or be clang-cl, and no flag may redirect its output"
        )
    text = re.sub(r"\\\r?\n", " ", os.fsdecode(depfile.read_bytes()))
    rule = text.partition(":")[2].partition("\n")[0]
    words = re.findall(r"(?:\\[ \t]|[^ \t\r])+", rule)
    return [re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", word) for word in words]


class CompileInputs(Inputs):
    """Every name that the sources seek, in every folder where a new file would be found."""

    def __init__(
        self, source: str, read: list[str], folders: list[str], flags: Flags, cache: Path
    ) -> None:
        super().__init__()
        self._folders = list(dict.fromkeys([*flags.values(*_FOLDER_OPTIONS), *folders]))
        self._texts = {path: _text_of(path) for path in {source, *read}}
        self._macros = "\n".join(
            f"#define {macro.replace('=', ' ', 1)}" for macro in flags.values("-D", "/D")
        )
        forced = flags.values(*_FORCING_OPTIONS)
        self._add_headers(forced)
        self._add_precompiled_headers(source, forced)
        self._add_tested_headers(cache)
        for name in (*flags.response_files, *flags.names()):
            self.read.update(self.find([""], name))

    @property
    def may_embed_files(self) -> bool:
        """Whether it is worth calling `add_embedded_files`."""
        texts = self._macros, *self._texts.values()
        return any(".incbin" in text or '.include \\"' in text for text in texts)

    def add_embedded_files(self, preprocessed: str) -> None:
        """Those that the assembler reads, for inline assembly."""
        joined = re.sub(r'(?<!\\)"\s*(?:# .*\s*)*"', "", preprocessed)
        waiting = set(_ASSEMBLER_INCLUDE.findall(joined))
        while waiting:
            for path in set(self.find(["", *self._folders], waiting.pop())) - self.read:
                self.read.add(path)
                waiting.update(re.findall(r'\.(?:incbin|include)\s*"([^"\n\0]+)"', _text_of(path)))

    def _add_headers(self, forced: list[str]) -> None:
        read = {os.path.realpath(path): path for path in self._texts}
        # For names that macros make.
        roots = {os.path.join(os.path.realpath(x), "") for x in self._folders}
        roots |= {os.path.join(os.path.dirname(path), "") for path in read}
        likely = {path.removeprefix(x) for x in roots for path in read if path.startswith(x)}

        names = set(forced)
        found = [path for name in forced for path in self.find([""], name)]
        for path, text in self._texts.items():
            for quoted, angled in set(_INCLUDE.findall(text)):
                own = {quoted or angled} if quoted or angled else likely
                names |= own
                for name in () if angled else own:
                    found += self.find([os.path.dirname(path)], name)
        for name in names:
            found += self.find(self._folders, name)

        # GCC lists a system header by its real path, which would hide a link that has moved.
        real = {path: os.path.realpath(path) for path in set(found)}
        spelled = {path for path in real if real[path] in read}
        self.read |= spelled | {read[path] for path in read.keys() - real.values()}

    def _add_precompiled_headers(self, source: str, forced: list[str]) -> None:
        """One takes the place of the first header, unlisted. It may be a folder of them."""
        first = ["".join(name) for name in _INCLUDE.findall(self._texts[source])]
        folders = ["", os.path.dirname(source), *self._folders]
        for name in filter(None, [*forced, *first]):
            self.read.update(self.find(folders, f"{name}.gch"), self.find(folders, f"{name}.pch"))
            for folder in folders:
                several = os.path.join(folder, f"{name}.gch")
                if os.path.isdir(several):
                    self.watch([several], but=Path(os.devnull))
                    self.read.update(glob.glob(os.path.join(glob.escape(several), "*")))

    def _add_tested_headers(self, cache: Path) -> None:
        names = _tested_names([self._macros, *self._texts.values()])
        folders = sorted({*self._folders, *map(os.path.dirname, self._texts)})
        if names is None:
            self.watch([folder or "." for folder in folders], but=cache)
        for name in names or ():
            self.present.update(self.find(folders, name))


def _tested_names(texts: Iterable[str]) -> set[str] | None:
    """Those in __has_include, or in a macro that stands for it. None if a macro makes one."""
    lines = [line for text in texts for line in set(_CONDITION_OR_MACRO.findall(text))]
    names = set()
    tests, waiting = set(_TESTS), list(_TESTS)
    while waiting:
        test = waiting.pop()
        use = re.compile(rf"\b{test}\b\s*(?:\(\s*(?:{_NAME}|(\w+)\s*\)|(.))|$)")
        for macro, parameters, body in (line for line in lines if test in line[2]):
            own = {"__VA_ARGS__", *re.findall(r"\w+", parameters)}
            for quoted, angled, word, other in use.findall(body):
                if other or (word and word not in own) or own & set(re.findall(r"\w+", angled)):
                    return None
                if quoted or angled:
                    names.add(quoted or angled)
                elif macro and macro not in tests:
                    tests.add(macro)
                    waiting.append(macro)
    return names


def _text_of(path: str) -> str:
    """With continued lines joined."""
    return read_text(path).replace("\r\n", "\n").replace("\\\n", "")
