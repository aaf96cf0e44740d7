"""Counts the instructions in attention's panel loops. It needs nvcc and nvdisasm, but no GPU.

The counts are evidence about the compiled code, and are not timings. A turn of a loop is its
shortest way through all the matrix instructions, the copies, and the option that is in use. That is
a chunk with no mask, which waits for nothing. On Hopper, other warps load, and are not counted.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[1]
# The products that a pass needs, however many it does.
PASSES = {"Forward": 2, "Queries": 3, "Keys": 4}
# What only an option's code has. The name of its file follows each instruction.
OPTIONS = {
    "soft cap": r"MUFU\.TANH",
    "bias": r"LDG\.E\.U16",
    "relative bias": r"^(?!.*U16).*\bLDG?\.E\b.*panel_adjusting\.h",
    "dropout": r"dropout\.h",
}


class Kernel(NamedTuple):
    chip: str
    stage: str
    width: int
    rounds: bool
    adjusts: bool = False

    def instance(self) -> str:
        name = "attend_by_warpgroups" if self.chip == "sm_90a" else "attend_panels"
        words = f"{self.adjusts}, {self.rounds}".lower()
        return f"{name}<BFloat16, Pass::k{self.stage}, {self.width}, {words}>"


KERNELS = [
    *(Kernel("sm_90a", stage, width, True) for width in (128, 64, 256) for stage in PASSES),
    *(Kernel("sm_90a", stage, 128, True, adjusts=True) for stage in PASSES),
    *(Kernel(chip, stage, 128, False) for chip in ("sm_90a", "sm_80") for stage in PASSES),
    *(Kernel("sm_80", "Forward", width, True) for width in (128, 64)),
    Kernel("sm_90a", "Forward", 64, True, adjusts=True),
    *(Kernel("sm_80", stage, 256, False) for stage in PASSES),
]


@dataclass
class Block:
    """Instructions that always run together."""

    lines: list[str] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)


class Turn(NamedTuple):
    lines: list[str]

    def count(self, pattern: str) -> int:
        return sum(re.search(pattern, line) is not None for line in self.lines)

    def matrix_work(self) -> int:
        """In a warp's products of 16 x 8 x 16."""
        wide = re.findall(r"HGMMA\.64x(\d+)x16", "\n".join(self.lines))
        return self.count(r"\bHMMA\.16816") + sum(int(columns) // 8 for columns in wide)

    def pairs(self) -> int:
        """A lane's. Each takes an exponential, and its rows take a few more."""
        return self.count(r"MUFU\.EX2") // 8 * 8


def disassemble(kernel: Kernel) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
        source.write_text(
            '#include "backends/gpu/attention/panel_path.h"\n'
            '#include "backends/gpu/attention/warpgroup_path.h"\n'
            "namespace oarlock::gpu::attention {\n"
            f"template __global__ void {kernel.instance()}(const Job<BFloat16>);\n}}\n"
        )
        flags = ["-std=c++20", "-O3", "-fmad=false", "--extended-lambda", "-DOARLOCK_WITH_CUDA"]
        flags += ["--expt-relaxed-constexpr", "-lineinfo", f"-arch={kernel.chip}", "-cubin"]
        flags += [f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]
        subprocess.run(["nvcc", *flags, source, "-o", cubin], check=True)
        return subprocess.check_output(["nvdisasm", "-c", "-g", cubin], text=True)


def blocks_of(listing: str) -> dict[str, Block]:
    blocks = {"start": (block := Block())}
    origin, goes_on = "", True

    def begin(label: str) -> Block:
        block.successors += [label] if goes_on else []
        return blocks.setdefault(label, Block())

    for line in listing.splitlines():
        if found := re.search(r'## File ".*/(.*?)"', line):
            origin = found[1]
        elif found := re.fullmatch(r"(\.L_x_\d+):", line):
            block, goes_on = begin(found[1]), True
        elif found := re.match(r"\s*/\*([0-9a-f]{4,})\*/\s*(.*?)\s*;", line):
            text = found[2]
            block.lines.append(f"{text} {origin}")
            if re.search(r"\b(BRA|EXIT|RET)\b", text):
                block.successors += re.findall(r"\.L_x_\d+", text)
                goes_on = re.match(r"(BRA(\.U)? `|EXIT|RET)", text) is None
                block, goes_on = begin(found[1]), True
    return blocks


def edges_back(blocks: dict[str, Block]) -> set[tuple[str, str]]:
    back, seen = set(), {"start"}
    trail = {"start": iter(blocks["start"].successors)}
    while trail:
        last = next(reversed(trail))
        if (after := next(trail[last], None)) is None:
            del trail[last]
        elif after in trail:
            back.add((last, after))
        elif after not in seen:
            seen.add(after)
            trail[after] = iter(blocks[after].successors)
    return back


def turns_of(blocks: dict[str, Block], wanted: str) -> Iterator[Turn]:
    """One for each loop."""
    back = edges_back(blocks)
    before: dict[str, list[str]] = {label: [] for label in blocks}
    for label, block in blocks.items():
        for after in block.successors:
            # A kernel ends in a jump to itself, which nothing reaches.
            if after != label and (label, after) not in back:
                before[after].append(label)
    order = list(TopologicalSorter(before).static_order())
    # Any matrix work outweighs what is wanted, and that outweighs any length.
    own = {label: Turn(block.lines) for label, block in blocks.items()}
    cost = {
        k: len(t.lines) - 1e5 * t.count(wanted) - 1e10 * t.matrix_work() for k, t in own.items()
    }
    for head in {head for _, head in back}:
        ways = {head: (cost[head], own[head].lines)}
        for label in order[order.index(head) + 1 :]:
            if reaching := [ways[earlier] for earlier in before[label] if earlier in ways]:
                total, lines = min(reaching)
                ways[label] = total + cost[label], lines + own[label].lines
        yield Turn(min(ways[last] for last, to in back if to == head)[1])


def chunk_of(blocks: dict[str, Block], option: str | None) -> Turn:
    """The innermost loop that multiplies."""
    wanted = "LDGSTS" if option is None else f"LDGSTS|{OPTIONS[option]}"
    turns = [turn for turn in turns_of(blocks, wanted) if turn.matrix_work() > 0]
    return min(turns, key=lambda turn: len(turn.lines))


class Counts(NamedTuple):
    instructions: int
    products: float
    for_each_useful: float
    for_each_pair: float
    spills: int


def counts_of(kernel: Kernel, turn: Turn) -> Counts:
    # A product takes this much work for a warp's 32 lanes.
    product = turn.pairs() * 32 * kernel.width / (16 * 8 * 16)
    length = len(turn.lines)
    return Counts(
        length,
        turn.matrix_work() / product,
        length / min(PASSES[kernel.stage] * product, turn.matrix_work()),
        length / turn.pairs(),
        turn.count(r"\b(LDL|STL)\b"),
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = Table("chip", "pass", "heads", "compute", "option", "instructions", "products")
    for column in ("for each useful matrix one", "for each pair", "spills"):
        table.add_column(column)
    for kernel in KERNELS:
        blocks = blocks_of(disassemble(kernel))
        for option in OPTIONS if kernel.adjusts else [None]:
            counts = counts_of(kernel, chunk_of(blocks, option))
            compute = "bfloat16" if kernel.rounds else "float"
            names = kernel.chip, kernel.stage.lower(), str(kernel.width), compute, option or ""
            table.add_row(*names, *(f"{round(count, 1):g}" for count in counts))
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
