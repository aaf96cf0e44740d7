"""The GPUs that .cu sources are compiled for. cmake/Extension.cmake chooses in the same way."""

import functools
import os
import re
import shutil

from oarlock._builder.flags import Flags

_VARIABLE = "OARLOCK_GPU_ARCHITECTURES"
_OPTION = re.compile(
    r"--?(arch|gencode|gpu-architecture|generate-code|offload-arch|amdgpu-target|cuda-gpu-arch)\b"
)
# For a machine with no GPU. The driver compiles sm_75's PTX for any later chip.
_USUAL_CUDA = ["75"]
_USUAL_HIP = ["gfx1030", "gfx90a"]


class Chips:
    """Those that the flags name, or else the variable, or else the machine's."""

    def __init__(self, who: str, is_hip: bool, compiler: str, flags: Flags) -> None:
        self._is_hip = is_hip
        self._compiler = compiler
        self._are_in_flags = any(map(_OPTION.match, flags.words))
        self.named = [] if self._are_in_flags else self._from_variable(who)
        is_native = any(word.endswith("native") for word in flags.words)
        asks = is_native if self._are_in_flags else not self.named
        self.present = self._from_machine() if asks else []

    def flags(self) -> list[str]:
        if self._are_in_flags:
            return []
        if self._is_hip:
            return [f"--offload-arch={chip}" for chip in self.named or self.present or _USUAL_HIP]
        chips = self.named or self._known_to_nvcc(self.present) or _USUAL_CUDA
        newest = max(chips, key=lambda chip: int(chip.rstrip("af")))
        targets = [(chip, f"sm_{chip}") for chip in chips] + [(newest, f"compute_{newest}")]
        return [f"-gencode=arch=compute_{chip},code={code}" for chip, code in targets]

    def _from_variable(self, who: str) -> list[str]:
        """The other vendor's chips may be there too."""
        text = os.environ.get(_VARIABLE, "")
        words = re.findall(r"[^;,\s]+", text)
        own = [word for word in words if word.startswith("gfx") == self._is_hip]
        chips = [re.sub(r"^sm_|\.", "", word) for word in own]
        form, example = (r"gfx[\w:+-]+", "gfx1100") if self._is_hip else (r"\d+[af]?", "86;120")
        if words and not (chips and all(re.fullmatch(form, chip) for chip in chips)):
            raise ValueError(f"{who}: {_VARIABLE} is {text!r}, but must be a list like {example}")
        return sorted(set(chips))

    def _from_machine(self) -> list[str]:
        """By the vendor's program, as a runtime that is started here would not survive a fork."""
        places = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(self._compiler)])
        program = shutil.which(
            "rocm_agent_enumerator" if self._is_hip else "nvidia-smi", path=places
        )
        if program is None:
            return []
        if self._is_hip:
            return sorted(set(re.findall(r"(?m)^gfx[1-9]\w+", _answer_of(program))))
        answer = _answer_of(program, "--query-gpu=compute_cap", "--format=csv,noheader")
        return sorted(set(map("".join, re.findall(r"(?m)^(\d+)\.(\d)\s*$", answer))))

    def _known_to_nvcc(self, chips: list[str]) -> list[str]:
        """A chip that is newer than nvcc runs the PTX of an older one."""
        known = _answer_of(self._compiler, "--list-gpu-arch").split() if chips else []
        return [chip for chip in chips if f"compute_{chip}" in known]


def _answer_of(program: str, *arguments: str) -> str:
    return _ask(os.stat(program).st_mtime_ns, program, *arguments)


@functools.cache
def _ask(_version: int, *command: str) -> str:
    import subprocess  # Its import takes longer than a cached load.

    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return ""
    return done.stdout.decode(errors="replace")
