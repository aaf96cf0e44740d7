"""The ranks of a group, kept in step: an error on one of them is raised on all."""

import contextlib
import enum
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from oarlock._libraries import torch_private as private

WHO = "distributed.sparse_attention"

# All meetings' messages are of one length, so ranks that are out of step still hear each other.
_MESSAGE_LENGTH = 20


class Stage(enum.IntEnum):
    STARTING = 0
    # Checkpointing makes a call again, within a backward pass.
    RESTARTING = 1
    FORWARD = 2
    BACKWARD = 3


_DOINGS = "starting a new call", "recomputing a call", "in a forward pass", "in a backward pass"


@dataclass
class Meeting:
    # What this rank has to tell, and afterwards what each rank told.
    said: Sequence[float] = ()
    heard: list[list[float]] = field(default_factory=list)


class Team:
    """It serves one call, and that call's backward pass."""

    def __init__(self, group: Any, arguments: Sequence[Any]) -> None:
        if not dist.is_initialized():
            raise RuntimeError(f"{WHO}: there is no process group: call init_process_group first")
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"{WHO}: group lacks this process, which is rank {dist.get_rank()}")
        backends = dist.get_backend_config(group).split(",")
        self.device_types = [backend.partition(":")[0] for backend in backends]
        # Messages must get through even if the arguments are on a wrong device.
        devices = [x.device for x in arguments if isinstance(x, torch.Tensor)]
        candidates = torch.device("cpu"), *devices, torch.device(self.device_types[0])
        self.device = next(each for each in candidates if each.type in self.device_types)
        # The same on all ranks, once they have agreed on a call.
        self.call_number = 0

    def start(self) -> contextlib.AbstractContextManager[Meeting]:
        is_in_backward_pass = private.running_task() >= 0
        return self.step(Stage.RESTARTING if is_in_backward_pass else Stage.STARTING)

    @contextlib.contextmanager
    def step(self, stage: Stage) -> Iterator[Meeting]:
        """The ranks meet at its end, and none goes on unless all can.

        Whatever may fail belongs in a step, and data is exchanged only right after one.
        """
        meeting = Meeting()
        try:
            yield meeting
        except Exception as error:
            self._meet(stage, meeting, _report_of(error))
            raise
        if (refusal := self._meet(stage, meeting, b"")) is not None:
            raise refusal

    def exchange(
        self, sent: torch.Tensor, sent_counts: list[int], received: torch.Tensor, counts: list[int]
    ) -> None:
        """Each rank hears from every other one directly, so each learns of one that has died."""
        try:
            dist.all_to_all_single(received, sent, counts, sent_counts, self._group)
        except RuntimeError as error:
            raise dist.DistError(
                f"{WHO}: rank {self.rank} could not exchange data with the others, of which one "
                f"may have died: {error}"
            ) from error

    def swap(
        self, values: Any, dtype: torch.dtype, sent_counts: list[int], counts: list[int]
    ) -> torch.Tensor:
        """As `exchange`, from a list or NumPy's array to a tensor on the CPU."""
        sent = torch.as_tensor(values, dtype=dtype, device=self.device)
        received = sent.new_empty(sum(counts))
        self.exchange(sent, sent_counts, received, counts)
        return received.cpu()

    def _tell_all(self, values: Sequence[Any], dtype: torch.dtype, counts: list[int]) -> list[Any]:
        # A call under torch.func is refused, and must still be able to say so.
        with private.without_functorch():
            heard = self.swap([*values] * self.size, dtype, [len(values)] * self.size, counts)
            return [part.tolist() for part in heard.split(counts)]

    def _meet(self, stage: Stage, meeting: Meeting, report: bytes) -> Exception | None:
        """Why this rank must stop on account of another, if it must."""
        message = [stage, self.call_number, len(report), *meeting.said]
        message += [0] * (_MESSAGE_LENGTH - len(message))
        while True:
            rows = self._tell_all(message, torch.float64, [_MESSAGE_LENGTH] * self.size)
            odd = next((rank for rank, row in enumerate(rows) if row[:2] != message[:2]), None)
            if odd is None:
                break
            # A rank that has moved on waits for the others to give up, so that no batch is skipped.
            if stage != Stage.STARTING:
                return _out_of_step(self.rank, stage, odd, Stage(int(rows[odd][0])))
        meeting.heard = [row[3:] for row in rows]
        lengths = [int(row[2]) for row in rows]
        if not any(lengths):
            return None
        reports = self._tell_all(report, torch.uint8, lengths)
        return next(_error_of(rank, bytes(each)) for rank, each in enumerate(reports) if each)


def _out_of_step(rank: int, stage: Stage, other_rank: int, other_stage: Stage) -> Exception:
    doing = "at another call" if other_stage == stage else _DOINGS[other_stage]
    return RuntimeError(
        f"{WHO}: rank {rank} is {_DOINGS[stage]} and rank {other_rank} is {doing}, but all must "
        "make the same calls and run their backward passes, in one order"
    )


def _report_of(error: Exception) -> bytes:
    classes = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
    return json.dumps([classes, str(error).removeprefix(f"{WHO}: ")]).encode()


def _error_of(rank: int, report: bytes) -> Exception:
    """In the nearest class that this process has, so that one `except` serves every rank."""
    classes, text = json.loads(report)
    is_of_argument = any(name in ("TypeError", "ValueError") for _, name in classes)
    what = "has an argument that is wrong" if is_of_argument else "failed"
    message = f"{WHO}: rank {rank} {what}: {text or classes[0][1]}"
    for module, name in classes:
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            # Some classes take more than a message.
            with contextlib.suppress(TypeError):
                return kind(message)
    return RuntimeError(message)
